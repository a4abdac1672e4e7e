# Example Prometheus alert rules. They expect a scrape job named `graphmill`, and one fleet.
# Every scheduler reports the whole fleet's gauges, so those take `max`. Each counts only the jobs
# that it ended itself, so those take `sum`.
groups:
  - name: graphmill
    rules:
      - alert: GraphmillSchedulerDown
        expr: up{job="graphmill"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The scheduler {{ $labels.instance }} cannot be scraped.

      - alert: GraphmillDatabaseDown
        expr: graphmill_database_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read its database, and accepts no job."

      - alert: GraphmillBrokerDown
        expr: graphmill_broker_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the broker, so jobs do not start."

      - alert: GraphmillBlobsDown
        expr: graphmill_blobs_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot read the blob store."

      - alert: GraphmillJobsFitNoWorker
        expr: |
          max(graphmill_unfit_jobs) > 0
          and sum(graphmill_workers{state="active"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} jobs fit no active worker. The dashboard says why."

      - alert: GraphmillNoWorker
        expr: |
          max(graphmill_jobs{state="queued"}) > 0
          and sum(graphmill_workers{state="active"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Jobs are waiting, and no worker is active.

      - alert: GraphmillQueueStalled
        expr: |
          max(graphmill_jobs{state="queued"}) > 0
          and sum(graphmill_workers{state="active"}) > 0
          and sum(rate(graphmill_jobs_ended_total[10m])) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Jobs are waiting and workers are active, yet no job ends.
          description: Check the broker, and what the dashboard says that a queued job waits for.

      - alert: GraphmillBacklog
        expr: |
          sum(max by (device) (graphmill_waiting_device_seconds))
          / clamp_min(sum(max by (device) (graphmill_workers{state="active"})), 1) > 1800
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Each worker has {{ $value | humanizeDuration }} of work waiting.

      - alert: GraphmillJobsFailing
        expr: |
          sum(rate(graphmill_jobs_ended_total{status="failed"}[5m]))
          / sum(rate(graphmill_jobs_ended_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of jobs fail."

      - alert: GraphmillJobsWaitLong
        expr: |
          histogram_quantile(0.95, sum by (le) (rate(graphmill_job_queued_seconds_bucket[10m])))
          > 600
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: One job in twenty waits over {{ $value | humanizeDuration }} to start.

      - alert: GraphmillWorkersChurning
        expr: sum(increase(graphmill_worker_departures_total[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: Workers keep leaving. Unless the fleet is being scaled down, read their logs.

      - alert: GraphmillSessionBroken
        expr: max(graphmill_broken_sessions) > 0
        labels: {severity: critical}
        annotations:
          summary: A session's log cannot be replayed. Its jobs fail until it is restored.

      - alert: GraphmillSessionDrifted
        expr: max(graphmill_drifted_sessions) > 0
        labels: {severity: info}
        annotations:
          summary: A replayed write gave another result than it first did.
