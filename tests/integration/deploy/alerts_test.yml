# For `promtool test rules`: a node is well for an hour, and then has every fault.
rule_files: [../../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="scopenode"}', values: 1x60 0x30 }
      - { series: 'scopenode_workers{pipeline="uc"}', values: 1x60 0x30 }
      - { series: 'scopenode_workers{pipeline="colposcopy"}', values: 1x90 }
      - { series: 'scopenode_backlog_age_seconds{pipeline="uc",priority="live"}', values: 2x60 0+60x30 }
      - { series: 'scopenode_backlog_age_seconds{pipeline="colposcopy",priority="bulk"}', values: 0+600x90 }
      - { series: 'scopenode_outbox_age_seconds{destination="PACS"}', values: 1x60 0+60x30 }
      - { series: 'scopenode_studies{state="held"}', values: 3x60 4x30 }
      - { series: 'scopenode_studies{state="delivered"}', values: 0+1x90 }
      - { series: 'scopenode_recent_events{action="image.refused"}', values: 0x60 1x30 }
      - { series: 'scopenode_recent_events{action="image.stored"}', values: 40x90 }
      - { series: 'scopenode_disk_size_bytes{folder="spool"}', values: 1000x90 }
      - { series: 'scopenode_disk_free_bytes{folder="spool"}', values: 350x60 350-3x30 }
      - { series: 'scopenode_received_age_seconds{priority="live"}', values: 80000x60 90000x30 }
      - { series: 'scopenode_received_age_seconds{priority="bulk"}', values: 900000x90 }
      - { series: 'scopenode_recent_events{action="fetch.succeeded"}', values: 0x60 1x30 }
      - { series: 'scopenode_turnaround_seconds{percentile="95"}', values: 620x60 1000x30 }
      - { series: scopenode_quiet_period_seconds, values: 600x90 }
      - { series: scopenode_problems, values: 0x60 1x30 }
      - { series: scopenode_audit_rows, values: 0+10x60 500x30 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 60m, exp_samples: [] }
      - expr: count by (alertname, pipeline, state) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples:
          - { labels: '{alertname="ScopeNodeDown"}', value: 1 }
          - { labels: '{alertname="ScopeNodeUnhealthy"}', value: 1 }
          - { labels: '{alertname="ScopeNodeNoWorker",pipeline="uc"}', value: 1 }
          - { labels: '{alertname="ScopeNodeBacklog",pipeline="uc"}', value: 1 }
          - { labels: '{alertname="ScopeNodeDeliveryStalled"}', value: 1 }
          - { labels: '{alertname="ScopeNodeStudiesNeedAPerson",state="held"}', value: 1 }
          - { labels: '{alertname="ScopeNodeNothingReceived"}', value: 1 }
          - { labels: '{alertname="ScopeNodeStudiesMissed"}', value: 1 }
          - { labels: '{alertname="ScopeNodeSlowTurnaround"}', value: 1 }
          - { labels: '{alertname="ScopeNodeImagesRefused"}', value: 1 }
          - { labels: '{alertname="ScopeNodeDiskFilling"}', value: 1 }
          - { labels: '{alertname="ScopeNodeAuditLogShrank"}', value: 1 }
