groups:
  - name: headway
    rules:
      # 99% and 95% are the presets' targets. Add a rule like these for each class of your own.
      - alert: HeadwayChatBelowTarget
        expr: >-
          sum by (model) (rate(headway_sla_requests_total{sla="chat", met="false"}[5m]))
          / sum by (model) (rate(headway_sla_requests_total{sla="chat"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Under 99% of chat requests to {{ $labels.model }} meet their targets"}
      - alert: HeadwayDocumentsBelowTarget
        expr: >-
          sum by (model) (rate(headway_sla_requests_total{sla="documents", met="false"}[5m]))
          / sum by (model) (rate(headway_sla_requests_total{sla="documents"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Under 95% of documents requests to {{ $labels.model }} meet their targets"}
      - alert: HeadwayShedding
        expr: sum by (model, sla) (rate(headway_refusals_total{reason=~"would_miss|queue_full"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} is overloaded, and refuses {{ $labels.sla }} requests"}
      - alert: HeadwayReplicaDown
        expr: min by (replica) (headway_replica_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "The Triton at {{ $labels.replica }} gets no requests"}
      - alert: HeadwayModelDown
        expr: max by (model) (headway_model_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No replica can answer for {{ $labels.model }}: see 'headway status'"}
      - alert: HeadwayTritonRestarted
        expr: increase(headway_triton_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The gateway has restarted its Triton: see 'headway status'"}
      - alert: HeadwayReplicaMetricsAbsent
        expr: max by (replica) (headway_replica_metrics_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The metrics of the Triton at {{ $labels.replica }} cannot be read"}
      - alert: HeadwayTooFewReplicas
        expr: max(headway_replicas_needed) > (sum(max by (replica) (headway_replica_up)) or vector(0))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The traffic needs {{ $value }} replicas, and fewer are up"}
      - alert: HeadwayKvCacheEvicting
        expr: sum by (model) (rate(headway_llm_evictions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model }} computes requests again for lack of KV cache"}
      - alert: HeadwayRolloutNotKept
        # A counter's first value is no increase, so the second half covers a series that is new.
        expr: >-
          headway_changes_total{outcome=~"rolled back|failed|refused"}
          unless headway_changes_total == (headway_changes_total offset 15m)
        labels: {severity: warning}
        annotations: {summary: "A config of {{ $labels.model }} was not kept: see 'headway status'"}
      - alert: HeadwayRedisDown
        expr: min(headway_redis_up) == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: Each gateway is enforcing the whole of every quota by itself}
      - alert: HeadwaySettingsRefused
        expr: min(headway_settings_valid) == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The settings file is bad, and the earlier settings are still in force"}
      - alert: HeadwayGatewayAbsent
        expr: absent(headway_open_requests)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: No gateway's metrics are being scraped}
