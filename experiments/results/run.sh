#!/usr/bin/env bash
# Runs our sweeps, and copies their small files to this folder. From the repository's root:
#   experiments/results/run.sh DATA WORKDIR [PATTERN [FLAG...]]
# DATA holds kuairand-pure, ml-100k, ml-1m-coarse, amazon-beauty, ebnerd-demo, trivago, online-retail,
# globo, lastfm, ml-1m-ordered, tafeng, ml-latest-small and taobao. PATTERN picks sweeps, as in
# 'depth-*', and each gets the FLAGs, such as --workers=2. A sweep that was stopped goes on where it was.
set -euo pipefail
data=$1 workdir=$2 pattern=${3:-*} flags=("${@:4}") results=$(dirname "$0")

# is_whole_run succeeds unless the FLAGs hold --dry_run or --tune_only.
is_whole_run() { [[ " ${flags[*]-} " != *\ --@(dry_run|tune_only)\ * ]]; }

# locate LOG sets the caller's `config` to the name of the log's config, and `inputs` to the flags
# that name its data. For Taobao, it also writes a mended copy of the file.
locate() {
  local log=$1 source behaviour=
  case $log in
    kuairand) config=kuairand source=path=$data/kuairand-pure ;;
    movielens) config=movielens source=path=$data/ml-100k ;;
    ml1m) config=movielens source=path=$data/ml-1m-coarse ;;
    amazon) config=amazon source=path=$data/amazon-beauty ;;
    ebnerd) config=ebnerd source=path=$data/ebnerd-demo/impressions.parquet
      behaviour=$data/ebnerd-demo/reads.parquet ;;
    trivago) config=trivago source=path=$data/trivago/impressions.parquet
      behaviour=$data/trivago/actions.parquet ;;
    globo) config=log source=path=$data/globo/impressions.parquet
      behaviour=$data/globo/other_clicks.parquet ;;
    globo_week) # This has Globo's clicks alone, for which the config samples the requests.
      config=globo source=path=$data/globo/events.parquet ;;
    retail) config=retail source=path=$data/online-retail ;;
    lastfm | tafeng) config=log source=path=$data/$log/events.parquet ;;
    ml1m_ordered) config=log source=path=$data/ml-1m-ordered/events.parquet ;;
    mlsmall) config=log source=path=$data/ml-latest-small/ratings.csv ;;
    taobao) # The sample's last line is cut off.
      config=log source=path=$workdir/taobao.csv
      mkdir -p "$workdir" && sed '$d' "$data/taobao/UserBehavior.csv" >"$workdir/taobao.csv" ;;
    control_*) config=control source=edition=${log#control_} ;;
  esac
  inputs=("--config.data.$source" ${behaviour:+"--config.data.behaviour_path=$behaviour"})
}

# sweep EXPERIMENT[:FORM] LOG RECIPE [FLAG...]
sweep() {
  local experiment=${1%:*} form=${1#"${1%:*}"} log=$2 recipe=$3 config inputs
  local name=${experiment##*/}-$log-$recipe
  shift 3
  [[ $name == $pattern ]] || return 0
  locate "$log"
  case $recipe in
    default) config=$config.py ;;
    untrended | learning | learning_uncounted) config=$config.py:timeline ;;
    tuned | heads | search | wider | sizes | full) config=$config.py:paper ;;
    *) config=$config.py:$recipe ;;
  esac
  # Experiments on one log and recipe share a folder, and so their common trials.
  local shared=$workdir/$log-$recipe out=$results/$name
  case $recipe in
    wider) shared=$workdir/$log-search ;;
    sizes | full) shared=$workdir/$log-ladder ;;
  esac
  python -m bst_jax.sweep --config="experiments/$experiment.py$form" --workdir="$shared" \
    --config.base="configs/$config" "${inputs[@]}" --config.seeds=0,1,2,3,4 "$@" \
    ${flags[@]+"${flags[@]}"}
  is_whole_run || return 0
  rm -rf "$out" && mkdir -p "$out"
  if [[ " $* " == *\ --tune_only\ * ]]; then
    cp "$shared"/tuning.csv "$out"
  else
    cp "$shared"/*.csv "$shared"/results.md "$shared"/figures/*.svg "$out"
    sed -i.bak 's|](figures/|](|' "$out/results.md" && rm "$out/results.md.bak"
  fi
}

# THE PAPER'S VERDICT. This plan was fixed before any of its trials scored a test row.
#
# Models    The paper's six, under the `paper` recipe with embeddings 16 wide. The paper gives 4 to
#           64. In pilots on KuaiRand and ML-100K, 16 validated as well as the recipe's 32, at 60%
#           of the cost.
# Training  On KuaiRand and ML-100K, until an epoch fails to raise the validation AUC. On ML-1M, for
#           one epoch. Validation picks the checkpoint.
# Tuning    On a log, all models get the same grid and seed, and successive halving. If a winner
#           lies at an edge, that log's grid is widened for all models, with --tune_only, before the
#           winner scores test. L2 is tuned on ML-100K alone: on KuaiRand it lowered the validation
#           AUC of a one-block pilot, and ML-1M has only one epoch.
# Seeds     Ten for one and two blocks, and the first five of them for the other models. The logs
#           share no seed, so that their errors are independent. What is left of ten core-hours goes
#           to one and two blocks, on the log where it narrows the pooled interval most. That is
#           judged by the intervals' widths alone, and never by where they lie.
# Estimates A difference uses every seed that both models have. The pooled one is the plain mean of
#           the three logs'. The main result is 2 blocks less 1, with its own 95% interval.
# Claims    "One block is best" is two comparisons, and "BST > DIN > WDL(+Seq) > WDL" is three, each
#           of neighbours. Both are judged by the rules of docs/sweeps.md, with Bonferroni's
#           correction within the claim and with the paper's gaps, on each log and pooled.
# Departure The MovieLens grids below were widened for DIN and WDL(+Seq) after one and two blocks had
#           scored test. That used validation alone, and those two winners stayed the same.
narrow=(--config.model.{item,category,position,user}_dim=16)
converged=(--config.train.evals_per_epoch=1 --config.train.patience=1)

# tuned EXPERIMENT LOG SEEDS [FLAG...]
tuned() {
  local experiment=$1 log=$2 seeds=$3 first rates training
  shift 3
  case $log in
    kuairand) first=100 rates=0.0025,0.005,0.01,0.02,0.04
      training=("${converged[@]}" --config.train.num_epochs=4) ;;
    movielens) first=200 rates=0.00125,0.0025,0.005,0.01,0.02,0.04,0.08
      training=("${converged[@]}" --config.train.num_epochs=20 --config.periods=4
        --config.train.table_update=dense --config.tune.train.table_l2=0,0.01,0.1,1) ;;
    ml1m) first=300 rates=0.005,0.01,0.02,0.04,0.08 training=(--config.train.num_epochs=1) ;;
  esac
  sweep "$experiment" "$log" tuned "${narrow[@]}" "${training[@]}" \
    --config.tune.train.learning_rate=$rates --config.seeds="$(seq -s, $first $((first + seeds - 1)))" "$@"
}
for log in kuairand ml1m movielens; do
  tuned depth $log 10 --config.model.num_heads=8 --config.grid.model.num_blocks=1,2
done
for log in kuairand ml1m movielens; do
  tuned baselines $log 5 --config.skip="('GRU', 'DIEN', 'BST, even attention')"
done
# Blocks against heads, at the paper's rate and for its one epoch.
sweep depth kuairand heads "${narrow[@]}" --config.seeds=100,101,102

# THE PAPER'S LADDER ON GLOBO. This plan was fixed before any of its trials scored a test row.
#
# Models    The paper's six, under the `paper` recipe with embeddings 16 wide, for one epoch. The
#           weights at its end are tested.
# Protocol  That of configs/globo.py: seven days train and the eighth tests, by the request AUC.
#           Each run is measured frozen, and in a replay that learns every five minutes. Training
#           draws one of a request's four negatives and weights it fourfold, for 40% of the work.
# Tuning    All models get the same grid of rates and warm-ups, and the same seed. They train on a
#           tenth of the users of six days, and the frozen AUC of the seventh day decides. A model
#           whose winner lies at the edge of the rates tries the next rate too. The winners go into
#           experiments/ladder.py, and serve every size.
# Sizes     3%, 10%, 30% and all of the training users, on the seeds 400 to 402.
# Seeds     The full size then gets further seeds, for all six models, until each neighbouring pair
#           has a half-width of at most 0.002, frozen and replayed, or the sample of users is what
#           keeps it above that. It gets at most eight. That is judged by the intervals' widths
#           alone, and never by where they lie.
# Heads     1 to 3 blocks against 1, 2, 4 and 8 heads, frozen, on a tenth of the users and three
#           seeds. Each depth keeps its tuned rate and warm-up.
# Claims    They are judged as above, at the full size. Globo stays out of the pooled mean.
# Departure After the tuning, the sampler stopped drawing a user's own later clicks, and began to
#           rotate a request's negatives. The tuning was not repeated. Two WDL trials had scored test
#           by then. They were thrown away, and their test figures were never read.
#           The full size got no further seeds. With the seeds' spread that its first three showed,
#           eight would still have left every frozen pair's half-width above 0.002. Three of the five
#           replayed pairs would have come to about 0.002 or less.
#           The full size ran as a sweep of its own, so the curve over the sizes ends at 30%.
search=("${narrow[@]}" --tune_only --config.tune.train.warmup_steps=0,100
  --config.data.training_negatives=1 --config.train.evals_per_epoch=1 --config.data.train_share=0.1
  --config.data.split.valid_start=2017-10-07T03:00 --config.data.end=2017-10-08T03:00
  --config.data.split.test_start= --config.data.split.test_fraction=0)
sweep baselines globo_week search "${search[@]}" --config.skip="('GRU', 'DIEN', 'BST, even attention')" \
  --config.tune.train.learning_rate=0.005,0.01,0.02,0.04
sweep baselines globo_week wider "${search[@]}" --config.tune.train.learning_rate=0.04,0.08 \
  --config.skip="('WDL', 'BST, 2 blocks', 'BST, 3 blocks', 'GRU', 'DIEN', 'BST, even attention', 'BST, 1 block')" \
  --config.reference=DIN
three_seeds=--config.seeds=400,401,402
sweep ladder globo_week full $three_seeds
sweep ladder globo_week sizes $three_seeds \
  --config.grid.data.train_share=0.03,0.1,0.3 --config.curve=data.train_share
sweep ladder globo_week heads $three_seeds --config.data.train_share=0.1 --config.train.learn_every=0 \
  --config.skip="('WDL', 'WDL(+Seq)', 'DIN')" --config.grid.model.num_heads=1,2,4,8 --config.curve=model.num_heads

# TWO RECENT IDEAS, from experiments/outside. This plan was fixed before they scored a test row.
#
# Models    On ML-100K, BST has the default recipe. On Globo, it is the ladder's with one block, on
#           a tenth of the users, and is measured frozen. Nothing is tuned for either idea.
# Estimates Each variant is compared with the BST of its own sweep, on five seeds. All are reported.

# idea NAME LOG RECIPE [FLAG...] sweeps an experiment that imports from its own folder.
idea() {
  PYTHONPATH=experiments/outside${PYTHONPATH:+:$PYTHONPATH} sweep "outside/$1" "${@:2}"
}

# pretrain LOG RECIPE [FLAG...] trains a next-item model. The sweep gpsd-LOG-RECIPE takes its embeddings.
pretrain() {
  local name=gpsd-$1-$2 config inputs
  [[ $name == $pattern ]] && is_whole_run || return 0
  locate "$1"
  python -m bst_jax.main --config="configs/$config.py:next_item" --workdir="$workdir/$name-embeddings" \
    "${inputs[@]}" "${@:3}" \
    --config.train.refit=False --config.train.evaluate_test=False --config.model.candidates=0
}
pretrain movielens default
idea gpsd movielens default "--config.train.embeddings_from=$workdir/gpsd-movielens-default-embeddings"
idea next_action movielens default

tenth=("${narrow[@]}" --config.metric=requests.auc --config.data.train_share=0.1
  --config.data.training_negatives=1 --config.train.evals_per_epoch=1 --config.train.warmup_steps=100)
pretrain globo_week paper --config.data.train_share=0.1
# The items' embeddings must be as wide as the next-item model's, and not narrow like the others.
idea gpsd globo_week paper "${tenth[@]}" --config.model.item_dim=64 \
  "--config.train.embeddings_from=$workdir/gpsd-globo_week-paper-embeddings"
idea next_action globo_week paper "${tenth[@]}"

# OTHER COMPARISONS, with each recipe untuned.
as_published=(--config.train.learning_rate=0.01 --config.train.table_l2=0)
sweep baselines:tuned amazon paper "${as_published[@]}" --config.skip=GRU,DIEN
for log in kuairand amazon; do sweep attention $log default; done
sweep attention movielens default --config.periods=4
for experiment in position history; do sweep $experiment movielens default; done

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

for log in kuairand movielens; do sweep seeds $log timeline; done
sweep seeds amazon timeline --config.seeds=0,1
sweep seeds ml1m timeline --config.seeds=0,1 \
  --config.model.item_dim=32 --config.train.batch_size=1024 \
  --config.train.learning_rate=4e-3 --config.train.table_l2=1e-4 --config.train.average_decay=0.997 \
  --config.train.evals_per_epoch=1
sweep seeds amazon untrended --config.data.item_trends=False --config.seeds=0,1,2
sweep reach movielens timeline --config.seeds=0,1 --config.train.num_epochs=4 \
  --config.train.batch_windows=8 --config.train.batch_size=1024 --config.train.learning_rate=5e-3

sweep seeds trivago timeline
short=(--config.seeds=0,1 --config.train.patience=2 --config.data.max_history=10
  --config.model.{item,position,action}_dim=8)
sweep requests trivago default "${short[@]}" --config.train.num_epochs=4
sweep requests ebnerd default "${short[@]}" --config.train.num_epochs=3

# The recipe :next_item as it is. These keys only state each log's protocol.
unlabelled=(--config.seeds=0,1,2 --config.data.columns.label=)
by_user=("${unlabelled[@]}" --config.data.split.by=user)
sweep seeds amazon next_item "${by_user[@]}" --config.data.seen=exclude \
  --config.data.same_time=file_order --config.data.columns.category=
sweep seeds lastfm next_item "${by_user[@]}" --config.data.seen=exclude
sweep seeds ml1m_ordered next_item "${by_user[@]}" --config.data.seen=exclude --config.seeds=0,1
sweep seeds tafeng next_item "${by_user[@]}" --config.data.seen=include --config.seeds=0
sweep seeds retail next_item "${unlabelled[@]}"
sweep seeds taobao next_item "${unlabelled[@]}" --config.seeds=0 \
  --config.data.column_names=user_id,item_id,category,type,timestamp
# This log played no part in choosing the recipe.
sweep seeds mlsmall next_item "${by_user[@]}" --config.data.columns.item=movieId --config.seeds=0

# published LOG [FLAG...] measures that log's finished sweep by the published protocol.
published() {
  local name=published-$1-next_item
  [[ $name == $pattern ]] && is_whole_run || return 0
  python -m experiments.published_protocol --workdir="$workdir/$name" "${@:2}" "$workdir/$1-next_item"
  mkdir -p "$results/$name" && cp "$workdir/$name"/results.{md,csv} "$results/$name"
}
published amazon
published lastfm
published ml1m_ordered --config.train.num_epochs=3

# The recipe :timeline as it is, with a round of learning every five minutes.
for log in globo ebnerd; do sweep seeds $log learning --config.train.learn_every=300; done
sweep seeds globo learning_uncounted --config.train.learn_every=300 --config.data.live_counts=False
