"""The worker: one process a device, fed by Celery. Each folder imports only those below it.

    process      one worker process: Celery's messages in, and HTTP calls out
    supervision  keeps such a process on each device
    inductor     the compile process
    execution    performs a task: fetch, build, compute, store, report
    state        sessions, variables, the context registry and the memory budget
    builds       a graph made ready to run, its variable formats, and its faster tiers
    batching     joins jobs, and guards their answers
    ops          the single-op manager, and plug-ins
    debug        dumps, overflow checks and profiles
    graphs       from a graph's data to calls of torch's operators
    devices      the CPU, the GPU and the event manager
    data         tensors and their bytes

`torch_internals` holds every use of torch's private names.
To follow a job, start at `execution.executor.Executor.perform`.
"""
