"""From a model's name to a running worker: loading on demand, evicting and restarting.

A `Pool` looks a name up in its `Registry` and gets a `ServedModel`, which is an `Instance` with a
set of adapters. An instance has the model's files, the `Leases` that keep it loaded, and a
`ReplicaSet`, which starts its replicas and has a `Router` choose among them. A `Replica` is the
state machine of one `WorkerProcess`, which loads when the `LoadQueue` admits it.
"""
