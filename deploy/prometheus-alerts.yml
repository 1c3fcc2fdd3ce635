groups:
  - name: snowshed
    rules:
      - alert: SnowshedDetached
        expr: snowshed_attached == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot reach Redis, so its reads go to the origin, within its share of max_concurrency"

      - alert: SnowshedInvalidationsPending
        expr: snowshed_pending_invalidations > 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has invalidations that the fleet has not confirmed"

      - alert: SnowshedInvalidationsSlow
        expr: histogram_quantile(0.9, sum by (job, le) (rate(snowshed_invalidation_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Invalidations are slow; the writers' logs name the node that they wait for"

      - alert: SnowshedFollowingBehind
        expr: max by (job, origin) (snowshed_follow_behind) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Following {{ $labels.origin }} is behind, so values live only for max_lag; /status gives the cause"

      - alert: SnowshedFollowingByCutovers
        expr: sum by (job, origin, cause) (rate(snowshed_follow_cutovers_total[5m])) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Writes to {{ $labels.origin }} keep cutting whole caches over ({{ $labels.cause }}); snowshed check shows the rules"

      - alert: SnowshedChangesPollFailing
        expr: max by (job, cache) (snowshed_changes_failing) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The poll for changes to {{ $labels.cache }} fails, so changed rows stay stale until their ttl; /status gives the cause"

      - alert: SnowshedBreakerOpen
        expr: max by (job, origin) (snowshed_origin_breaker_open) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Origin {{ $labels.origin }} keeps failing, so its misses get errors"

      - alert: SnowshedReadsFailing
        expr: >-
          sum by (job, cache) (rate(snowshed_reads_total{source="failed"}[5m]))
          / sum by (job, cache) (rate(snowshed_reads_total[5m])) > 0.01
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Over 1% of the reads of {{ $labels.cache }} fail"

      - alert: SnowshedOriginBudgetNearlySpent
        expr: >-
          sum by (job, origin) (rate(snowshed_origin_seconds_total[5m]))
          / max by (job, origin) (snowshed_origin_max_concurrency) > 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Origin {{ $labels.origin }} runs at over 80% of max_concurrency"

      - alert: SnowshedFilterOff
        expr: min by (job, cache) (snowshed_filter_active) == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The filter of {{ $labels.cache }} turns nothing away"

      - alert: SnowshedFilterScanFailing
        expr: max by (job, cache) (snowshed_filter_failing) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The key scan of {{ $labels.cache }} fails; /status gives the cause"

      - alert: SnowshedCallerThrottled
        expr: sum by (job, cache) (rate(snowshed_reads_total{source="throttled"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "A caller of {{ $labels.cache }} keeps passing its misses_per_second"

      - alert: SnowshedConnectionsRefused
        expr: rate(snowshed_connections_refused_total[5m]) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has reached max_connections"

      - alert: SnowshedReloadFailed
        expr: snowshed_reload_failing == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refused its new config and keeps the old one; its log gives the cause"

      - alert: SnowshedCertificateEndsSoon
        expr: snowshed_certificate_end_timestamp_seconds - time() < 14 * 86400
        labels:
          severity: warning
        annotations:
          summary: "The certificate of {{ $labels.certificate }} on {{ $labels.instance }} expires within 14 days; replace it and reload"

      - alert: SnowshedJwksFailing
        expr: snowshed_jwks_failing == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot fetch a jwks_url, so it refuses tokens by new keys and accepts those by withdrawn ones"
