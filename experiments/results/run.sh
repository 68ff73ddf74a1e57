#!/usr/bin/env bash
# Runs the sweeps whose results lie here, and copies their small files. From the repository's root:
#   experiments/results/run.sh DATA WORKDIR [PATTERN]
# DATA holds kuairand-pure, ml-100k and amazon-beauty. PATTERN picks sweeps, as in 'depth-*'.
set -euo pipefail
data=$1 workdir=$2 pattern=${3:-*}

sweep() {
  local experiment=$1 config=$2 recipe=$3 folder
  local name=$experiment-$config-${recipe:-default}
  [[ $name == $pattern ]] || return 0
  case $config in
    kuairand) folder=kuairand-pure ;;
    movielens) folder=ml-100k ;;
    amazon) folder=amazon-beauty ;;
  esac
  # Experiments on one log and recipe share a folder, and so their common trials.
  local shared=$workdir/$config-${recipe:-default}
  python -m bst_jax.sweep --config="experiments/$experiment.py" --workdir="$shared" \
    --config.base="configs/$config.py${recipe:+:$recipe}" --config.data.path="$data/$folder"
  mkdir -p "experiments/results/$name"
  cp "$shared"/results.{csv,md} "$shared"/figures/*.svg "experiments/results/$name"
}

for config in movielens kuairand; do sweep depth $config paper; done
for config in movielens kuairand amazon; do sweep baselines $config paper; done
for experiment in depth baselines position history; do sweep $experiment movielens ""; done
for config in movielens kuairand amazon; do sweep ablation $config best; done
sweep features kuairand best
