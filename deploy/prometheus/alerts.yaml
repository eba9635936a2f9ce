# Example alerts. Scrape every scheduler, with one job for each cluster.
groups:
  - name: serviced-sched
    rules:
      - alert: ServicedSchedNoLeader
        expr: max by (job) (serviced_sched_leader) == 0 or absent(serviced_sched_leader)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No scheduler leads, so nothing is placed or repaired.
          action: Run `serviced-sched doctor`.

      - alert: ServicedSchedNoStandby
        expr: max by (job) (serviced_sched_agents{role="scheduler"}) < 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: There is no standby scheduler to take over.
          action: Start a second agent with the scheduler role.

      - alert: ServicedSchedZooKeeperAtRisk
        expr: min by (job) (serviced_sched_zookeeper_failures_survived) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: ZooKeeper would lose its quorum if one more member failed.
          action: "`serviced-sched status` lists the members. Bring three schedulers up."

      - alert: ServicedSchedLeaderFlapping
        expr: sum by (job) (increase(serviced_sched_leader_terms_total[15m])) > 4
        labels: {severity: warning}
        annotations:
          summary: The leader keeps changing or restarting.
          action: Look at ZooKeeper's latency and the schedulers' logs.

      - alert: ServicedSchedHostsDown
        expr: sum by (job) (serviced_sched_hosts{state=~"degraded|unreachable|lost"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Hosts that are degraded, unreachable or lost: {{ $value }}."
          action: Run `serviced-sched hosts`.

      - alert: ServicedSchedNotRedundant
        expr: min by (job, by) (serviced_sched_redundant) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The cluster would not repair the loss of some {{ $labels.by }} by itself."
          action: Run `serviced-sched check --lose {{ $labels.by }}`.

      - alert: ServicedSchedBrakeOn
        expr: max by (job) (serviced_sched_braked_hosts) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Hosts that vanished together, and whose instances are not replaced: {{ $value }}."
          action: Run `serviced-sched brake`. Fix the network or, if the hosts are really gone, run `brake release`.

      - alert: ServicedSchedStoreRestored
        expr: max by (job) (serviced_sched_store_restored) > 0
        labels: {severity: critical}
        annotations:
          summary: The store has gone back in time, so nothing is placed or repaired.
          action: Apply any definitions that it lost, then run `serviced-sched brake release`.

      # An avoided host is tried again at least every 15 minutes, which must not end the alert.
      - alert: ServicedSchedHostsAvoided
        expr: max by (job) (max_over_time(serviced_sched_hosts{state="avoided"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Hosts on which instances fail that work elsewhere: {{ $value }}."
          action: "`serviced-sched hosts` names them, and `events` gives the failures."

      - alert: ServicedSchedHostsShort
        expr: max by (job, resource) (serviced_sched_short_hosts) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Hosts that are short of {{ $labels.resource }}, and get no new work: {{ $value }}."
          action: "`serviced-sched hosts` names them, and `events` says why no instance was moved."

      - alert: ServicedSchedInstancesPending
        expr: max by (job) (serviced_sched_pending_age_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: An instance has had no host for over 15 minutes.
          action: "`serviced-sched ps` gives the reason."

      - alert: ServicedSchedAutoscaleBlocked
        expr: max by (job, state) (serviced_sched_autoscaled_services{state=~"no-data|at-max|quota|no-room|refused"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Services whose count cannot follow their load ({{ $labels.state }}): {{ $value }}."
          action: "`serviced-sched services` names them, and gives the reason."

      - alert: ServicedSchedInstancesFailing
        expr: sum by (job) (increase(serviced_sched_instance_failures_total[15m])) >= 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Instances keep exiting, or cannot start.
          action: "`serviced-sched ps` gives the exit codes."

      - alert: ServicedSchedInstancesExited
        expr: max by (job) (serviced_sched_instances{state="exited"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Instances that their restart policy does not restart: {{ $value }}."
          action: Run `serviced-sched ps` and `logs`, then `restart`.

      - alert: ServicedSchedInstancesUnhealthy
        expr: max by (job) (serviced_sched_instances_unhealthy) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Instances that fail their health check: {{ $value }}."
          action: Run `serviced-sched ps`, then `logs`.

      - alert: ServicedSchedRunFailed
        expr: max by (job, app, service) (serviced_sched_last_run_failed) == 1
        labels: {severity: warning}
        annotations:
          summary: The last run of {{ $labels.app }}.{{ $labels.service }} failed.
          action: "`serviced-sched runs` gives the reason, and `runs logs` the output."

      - alert: ServicedSchedRunsSkipped
        expr: max by (job, app, service) (serviced_sched_last_run_skipped) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A scheduled run of {{ $labels.app }}.{{ $labels.service }} was skipped, and none has ended since.
          action: "`serviced-sched runs` gives the reason. If an earlier run hangs, cancel it and set a `deadline`."

      - alert: ServicedSchedJobStalled
        expr: max by (job) (serviced_sched_jobs{state="stalled"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Updates or drains that cannot continue: {{ $value }}."
          action: "`serviced-sched jobs` names them, and `jobs show` gives the reason."

      - alert: ServicedSchedPoolNearlyFull
        expr: |
          max by (job, pool) (serviced_sched_memory_reserved_bytes / serviced_sched_memory_capacity_bytes) > 0.9
          or max by (job, pool) (serviced_sched_cpu_reserved_cores / serviced_sched_cpu_capacity_cores) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} is over 90% reserved.
          action: Add a host. Otherwise the instances of a lost host may not fit elsewhere.

      # A host renews its certificate after a third of its life.
      - alert: ServicedSchedCertificateNotRenewed
        expr: serviced_sched_certificate_expiry_seconds < serviced_sched_certificate_life_seconds / 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A host has not renewed its certificate, and must join again once that expires.
          action: "`serviced-sched ca status` names it. Start its agent and read its log, or run `remove-host`."

      - alert: ServicedSchedSlowCommits
        expr: |
          histogram_quantile(0.99, sum by (job, le) (rate(serviced_sched_commit_seconds_bucket[10m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Commits to the store take over a second.
          action: Look at ZooKeeper's disks.

      - alert: ServicedSchedLostImages
        expr: max by (job) (serviced_sched_lost_images) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No live host keeps a service's built image or mounted files.
          action: "`serviced-sched status` names the apps; apply each again from its folder."

      - alert: ServicedSchedCorruptRecords
        expr: max by (job) (serviced_sched_corrupt_records) > 0
        labels: {severity: critical}
        annotations:
          summary: The store holds records that cannot be read.
          action: "`serviced-sched status` names them."
