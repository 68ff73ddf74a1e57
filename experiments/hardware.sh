#!/usr/bin/env bash
# Runs the tests and the benchmark on this machine's NVIDIA GPU or TPU, or else on its CPU.
#   experiments/hardware.sh [--install] [FLAG...]
# It uses the packages that are installed, and skips what needs any other. --install first adds the
# machine's JAX and the extras `dev` and `bench`, as `make hardware` does.
# The FLAGs go to the benchmark, and PYTEST_ADDOPTS to the tests. JAX_PLATFORMS overrules the search
# for an accelerator.
set -euo pipefail
cd "$(dirname "$0")/.."

install=false
if [[ ${1-} == --install ]]; then
  install=true
  shift
fi

has_module() {
  python -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('$1'))"
}

has_tpu() {
  # A chip is /dev/accelN up to v4, and /dev/vfio/N from v5 on. Many machines have /dev/vfio/vfio.
  [[ -n ${TPU_ACCELERATOR_TYPE-} ]] ||
    compgen -G '/dev/accel[0-9]*' >/dev/null ||
    compgen -G '/dev/vfio/[0-9]*' >/dev/null
}

if [[ -n ${JAX_PLATFORMS-} ]]; then
  platform=${JAX_PLATFORMS%%,*}
elif nvidia-smi >/dev/null 2>&1; then
  platform=cuda
elif has_tpu; then
  platform=tpu
else
  platform=cpu
fi

jax=jax # the package to install for this platform
workers=2 # pytest's worker processes; 0 runs the tests in its main process
rows=() # the benchmark's flag that picks its rows, if some must be left out
case $platform in
cuda | gpu)
  jax="jax[cuda13]"
  # With its platform named, JAX fails where it would fall back on the CPU.
  export JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false
  ;;
tpu)
  jax="jax[tpu]"
  export JAX_PLATFORMS=tpu,cpu
  # A TPU serves one process, so the rows that time two of ours are left out.
  workers=0
  rows=('--only=^(Training|Scoring|Batches)|^Timeline, \w+$')
  ;;
esac

if $install; then
  python -m pip install --quiet --editable ".[dev,bench]" "$jax"
fi
if ! python -c "import jax; print('Devices:', jax.devices())"; then
  echo "JAX cannot use the platform $platform. Install $jax, as --install does," \
    "or set JAX_PLATFORMS=cpu to test the CPU." >&2
  exit 1
fi

# The benchmark runs even if a test fails. The script then exits with the tests' status.
status=0
if has_module pytest; then
  options=(-q -rfEs -p tests.skip_missing)
  if has_module xdist; then
    options+=(-n "$workers" --dist loadfile)
  fi
  # The tests compare scores closely, and their batches are too small to share out.
  gpus=${CUDA_VISIBLE_DEVICES:-0}
  CUDA_VISIBLE_DEVICES=${gpus%%,*} JAX_DEFAULT_MATMUL_PRECISION=highest \
    XLA_FLAGS=--xla_gpu_exclude_nondeterministic_ops=true \
    python -m pytest "${options[@]}" || status=$?
else
  echo "All tests are skipped, since pytest is not installed."
fi
python -m experiments.speed ${rows[@]+"${rows[@]}"} "$@"
exit "$status"
