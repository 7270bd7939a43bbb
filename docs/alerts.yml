# Example alerts for Prometheus. Name this file under `rule_files`, and adjust the thresholds.
# They expect the routers to be scraped as the job `slot-router`.
groups:
  - name: slot-router-servers
    rules:
      - alert: RouterDown
        expr: up{job="slot-router"} == 0
        for: 1m
        annotations:
          summary: "The router {{ $labels.instance }} does not answer."
      - alert: NoLeader
        # The routers of one store are those whose URLs are the same after the role.
        expr: |
          max by (job, store) (
            router_leading * ignoring (location, store) group_left (store)
            label_replace(router_store_info, "store", "$1", "location", "(?:postgresql://(?:.*@)?)?(.*)")
          ) == 0
        for: 1m
        annotations:
          summary: "Every router of {{ $labels.store }} stands by, so no job moves. Their status pages say why."
      - alert: SlotsNearlyTaken
        expr: router_slots_used > 0.9 * router_slots
        for: 2m
        annotations:
          summary: Over 90% of the slots are taken. When all are, new clients are refused.

  - name: slot-router-queues
    rules:
      - alert: PublishersGetBusy
        expr: router_subscriptions_full > 0
        for: 2m
        annotations:
          summary: A backlog is full. The status page says whose, and why.
      - alert: JobsWaitTooLong
        expr: router_group_oldest_seconds > 600 unless router_group_paused == 1
        annotations:
          summary: "Group {{ $labels.group }} of {{ $labels.pattern }} has a message over ten minutes old."
      - alert: JobsKeepFailing
        expr: router_subscriptions_by_state{state="failing"} > 0
        for: 2m
        annotations:
          summary: So many jobs fail that the rest are held back. The status page says whose.
      - alert: WorkerHangs
        expr: router_subscriptions_by_state{state="hung"} > 0
        for: 5m
        annotations:
          summary: A worker has let a job time out, or has fallen silent with one. The status page says which.
      - alert: GroupLeftPaused
        expr: router_subscriptions_by_state{state="paused"} > 0
        for: 1h
        annotations:
          summary: A group has been paused for an hour. See routerctl groups.
      - alert: ScheduleNotFiring
        expr: router_schedule_late_seconds > 1
        for: 2m
        annotations:
          summary: "The schedule {{ $labels.name }} on {{ $labels.queue }} is late. See routerctl schedules."
      - alert: MessagesDie
        expr: increase(router_died_total[10m]) > 0
        annotations:
          summary: Messages became dead letters. See routerctl dead.
      - alert: DeadLettersAreDropped
        expr: increase(router_discards_total{reason="dead_letters_full"}[10m]) > 0
        annotations:
          summary: Dead letters were dropped for lack of room. Requeue or purge them with routerctl dead.

  - name: slot-router-store
    rules:
      - alert: StoreNearlyFull
        expr: router_store_used_bytes > 0.8 * router_store_limit_bytes
        for: 5m
        annotations:
          summary: The store is over 80% full. Work off a backlog, or raise --store-size.
      - alert: StoreDiskNearlyFull
        expr: router_store_disk_free_bytes < 2^30 and router_store_used_bytes > 0
        for: 5m
        annotations:
          summary: The store's disk has less than 1 GiB free. When it is full, publishers get Busy.
      - alert: StoreCommitsAreSlow
        expr: router_store_slow_seconds > 0
        for: 1m
        annotations:
          summary: The store's disk is slow or hangs, and each publish to a group waits for it.
      - alert: StoreDamaged
        # Not increase(): damage can be found at the start, before the first scrape.
        expr: router_discards_total{reason="store_damaged"} > 0
        annotations:
          summary: Stored messages failed a checksum. Check the disk, and see the runbook.
