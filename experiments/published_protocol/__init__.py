"""This experiment measures finished `:next_item` runs as published next-item models are measured.

    python -m experiments.published_protocol --workdir=runs/published runs/seeds-lastfm

It takes a sweep's folder, or the folders of runs, that differ only in their seeds. They must be
split by user, and have `train.refit=False`. Their networks are used as they are.

A run's own test figures know the validation events: its second stage is fitted on them, and counts
them. Published models use those events only to pick a checkpoint, and as history. So here the
counts are those of the training events alone. The second stage's weights come from one *auxiliary*
run on the training events, which holds out each user's last training basket and fits them on that.

`--config.KEY=VALUE` changes the auxiliary run, as in `--config.train.num_epochs=5`. It is kept in
the workdir, and the same command resumes it. The results go to results.md and results.csv there.

- `runs.py` finds and checks the given runs, and trains the auxiliary one.
- `measuring.py` ranks the catalogue for the test users.
- `tables.py` turns their metrics into the results.
"""
