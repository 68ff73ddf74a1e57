#!/usr/bin/env bash
# Runs our sweeps, and copies their small files to this folder. From the repository's root:
#   experiments/results/run.sh DATA WORKDIR [PATTERN]
# DATA holds kuairand-pure, ml-100k, ml-1m-coarse, amazon-beauty, online-retail, ml-latest-small and
# taobao. PATTERN picks sweeps, as in 'depth-*'. A sweep that was stopped goes on where it was.
set -euo pipefail
data=$1 workdir=$2 pattern=${3:-*}

# sweep EXPERIMENT[:FORM] LOG RECIPE [FLAG...]
sweep() {
  local experiment=${1%:*} form=${1#"${1%:*}"} log=$2 recipe=$3 config source
  local name=$experiment-$log-$recipe
  shift 3
  [[ $name == $pattern ]] || return 0
  case $log in
    kuairand) config=kuairand source=path=$data/kuairand-pure ;;
    movielens) config=movielens source=path=$data/ml-100k ;;
    ml1m) config=movielens source=path=$data/ml-1m-coarse ;;
    amazon) config=amazon source=path=$data/amazon-beauty ;;
    retail) config=retail source=path=$data/online-retail ;;
    mlsmall) config=log source=path=$data/ml-latest-small/ratings.csv ;;
    taobao) # The sample's last line is cut off.
      config=log source=path=$workdir/taobao.csv
      mkdir -p "$workdir" && sed '$d' "$data/taobao/UserBehavior.csv" >"$workdir/taobao.csv" ;;
    control_*) config=control source=edition=${log#control_} ;;
  esac
  case $recipe in
    default) config=$config.py ;;
    untrended) config=$config.py:timeline ;;
    attributes) config=$config.py:next_item ;;
    converged) config=$config.py:paper ;;
    *) config=$config.py:$recipe ;;
  esac
  # Experiments on one log and recipe share a folder, and so their common trials.
  local shared=$workdir/$log-$recipe out=experiments/results/$name
  python -m bst_jax.sweep --config="experiments/$experiment.py$form" --workdir="$shared" \
    --config.base="configs/$config" "--config.data.$source" --config.seeds=0,1,2,3,4 "$@"
  rm -rf "$out" && mkdir -p "$out"
  cp "$shared"/*.csv "$shared"/results.md "$shared"/figures/*.svg "$out"
}

# The paper's table at the paper's own settings. Fixing the tuned keys skips the tuning stage.
as_published=(--config.train.learning_rate=0.01 --config.train.table_l2=0)
for log in kuairand movielens; do sweep baselines:tuned $log paper "${as_published[@]}"; done
sweep baselines:tuned amazon paper "${as_published[@]}" --config.skip=GRU,DIEN
sweep baselines:tuned ml1m paper "${as_published[@]}" --config.skip="('GRU', 'DIEN', 'BST, 3 blocks')"
for log in kuairand amazon; do sweep depth $log paper --config.model.num_heads=8; done
sweep depth ml1m paper --config.model.num_heads=8 --config.grid.model.num_blocks=1,2

# Blocks against heads.
sweep depth movielens paper
sweep depth kuairand default --config.grid.model.num_blocks=1,2 --config.grid.model.num_heads=1,4,8

for log in kuairand amazon; do sweep attention $log default; done
sweep attention movielens default --config.periods=4
sweep depth movielens default --config.periods=4 --config.model.num_heads=4 \
  --config.grid.model.num_blocks=1,2
for experiment in baselines position history; do sweep $experiment movielens default; done

# Each simulated control needs one ability, and `none` needs no history at all.
for rule in attention none; do sweep attention control_$rule default; done
for rule in gap none; do sweep position control_$rule default; done
for rule in depth none; do
  sweep depth control_$rule default --config.model.num_heads=4 --config.grid.model.num_blocks=1,2
done

for log in kuairand movielens amazon; do
  sweep seeds $log best
  sweep ablation $log best --config.seeds=0,1,2
done
sweep features kuairand best --config.seeds=0,1,2

for log in kuairand movielens amazon; do sweep seeds $log timeline; done
sweep seeds ml1m timeline --config.model.item_dim=32 --config.train.batch_size=1024 \
  --config.train.learning_rate=4e-3 --config.train.table_l2=1e-4 --config.train.average_decay=0.997 \
  --config.train.evals_per_epoch=1
sweep seeds amazon untrended --config.data.item_trends=False --config.seeds=0,1,2
sweep reach movielens timeline --config.seeds=0,1 --config.train.num_epochs=4 \
  --config.train.batch_windows=8 --config.train.batch_size=1024 --config.train.learning_rate=5e-3

in_file_order=(--config.seeds=0,1,2 --config.data.same_time=file_order)
sweep seeds amazon next_item "${in_file_order[@]}" --config.data.columns.category=
sweep seeds amazon attributes "${in_file_order[@]}" --config.data.columns.category=attribute_ids \
  --config.model.{hidden,item,category,era}_dim=128 --config.model.mlp_dims=256 \
  --config.model.dropout_rate=0.5 --config.model.logit_scale=12 --config.train.learning_rate=5e-3
sweep seeds retail next_item --config.seeds=0,1,2
# The recipe as it is, on logs that played no part in choosing it.
unlabelled=(--config.seeds=0,1,2 --config.data.columns.label=)
sweep seeds mlsmall next_item "${unlabelled[@]}" --config.data.columns.item=movieId --config.data.split.by=user
sweep seeds taobao next_item "${unlabelled[@]}" --config.data.column_names=user_id,item_id,category,type,timestamp

# The paper's models, each tuned alike and trained to its best validation AUC.
sweep baselines:tuned movielens converged --config.train.num_epochs=20 --config.train.patience=2 \
  --config.tune.train.table_l2=0,1e-3 --config.skip="('GRU', 'DIEN', 'BST, 3 blocks')"
