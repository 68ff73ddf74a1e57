"""This package runs a trained model as an HTTP service, which keeps what it has been told.

These modules hold the model and its state, and know nothing of HTTP:

    live.py        `LiveModel`, which observes, learns, forgets and changes runs while it serves
    revisions.py   a model with its place in the journal, and how one is rebuilt from that
    chores.py      the thread that does its background work
    warm_up.py     compiling a model's code before any request needs it
    internals.py   what the service needs of a model beyond its public methods
    state.py       the state's folder, with its lock and its snapshots
    journal.py     the database of all that was observed
    journal_log/   writing the journal as a log that training reads

These put it behind HTTP, and need the extra `serve`:

    server.py      the process: its socket, its signals and Uvicorn
    app.py         the application, and how it answers each kind of error
    routes.py      what each route does
    bodies.py      the JSON that the routes take, and its limits
    guards.py      the token, and what is refused before a body is read
    metrics.py     what Prometheus is told
    quality.py     the running request AUC and calibration of the served lists
"""
