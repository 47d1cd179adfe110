groups:
  - name: scopenode
    rules:
      - alert: ScopeNodeDown
        expr: up{job="scopenode"} == 0 or absent(up{job="scopenode"})
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "The node or its database is down. Run scopenode doctor." }

      - alert: ScopeNodeUnhealthy
        expr: max(scopenode_problems) > 0
        for: 2m
        labels: { severity: critical }
        annotations: { summary: "The node has a problem that it cannot mend. /healthz and its log name it." }

      - alert: ScopeNodeNoWorker
        expr: max by (pipeline) (scopenode_workers) == 0
        for: 5m
        labels: { severity: critical }
        annotations: { summary: "No worker has the {{ $labels.pipeline }} model. Run scopenode doctor." }

      - alert: ScopeNodeBacklog
        expr: max by (pipeline) (scopenode_backlog_age_seconds{priority="live"}) > 300
        for: 2m
        labels: { severity: warning }
        annotations: { summary: "Live {{ $labels.pipeline }} studies wait over 5 minutes. Check the broker, or add workers." }

      - alert: ScopeNodeDeliveryStalled
        expr: max by (destination) (scopenode_outbox_age_seconds) > 600
        labels: { severity: critical }
        annotations: { summary: "Results have waited 10 minutes for {{ $labels.destination }}. Run scopenode status." }

      # A day without a study counts from Tuesday to Friday (UTC), and four days always. Fit this to the clinic's hours.
      - alert: ScopeNodeNothingReceived
        expr: >-
          (min(scopenode_received_age_seconds{priority="live"}) > 86400 and on () (day_of_week() >= 2 <= 5))
          or min(scopenode_received_age_seconds{priority="live"}) > 4 * 86400
        labels: { severity: warning }
        annotations: { summary: "No study has been sent for over a day. Check the PACS's forwarding rule." }

      - alert: ScopeNodeStudiesMissed
        expr: max by (action) (scopenode_recent_events{action=~"fetch.succeeded|fetch.failed"}) > 0
        labels: { severity: warning }
        annotations: { summary: "The PACS has images that it did not send ({{ $labels.action }}). Check its forwarding rule, and the node's log." }

      - alert: ScopeNodeSlowTurnaround
        expr: max(scopenode_turnaround_seconds{percentile="95"}) - max(scopenode_quiet_period_seconds) > 300
        for: 5m
        labels: { severity: warning }
        annotations: { summary: "Results reach the PACS over 5 minutes after the quiet period. Check the backlog and the outbox." }

      - alert: ScopeNodeStudiesNeedAPerson
        expr: max by (state) (scopenode_studies{state=~"held|failed|incomplete"} - scopenode_studies offset 1h) > 0
        labels: { severity: warning }
        annotations: { summary: "More studies are {{ $labels.state }} than an hour ago. See the worklist." }

      - alert: ScopeNodeImagesRefused
        expr: max(scopenode_recent_events{action="image.refused"}) > 0
        labels: { severity: warning }
        annotations: { summary: "The node has refused images. Its log says why." }

      - alert: ScopeNodeDiskFilling
        expr: >-
          scopenode_disk_free_bytes < 0.1 * scopenode_disk_size_bytes
          or (scopenode_disk_free_bytes < 0.4 * scopenode_disk_size_bytes
              and predict_linear(scopenode_disk_free_bytes[6h], 86400) < 0)
        for: 15m
        labels: { severity: warning }
        annotations: { summary: "The {{ $labels.folder }} disk is filling. Add space, or lower purge_after_days and expire_after_days." }

      - alert: ScopeNodeAuditLogShrank
        expr: scopenode_audit_rows < max_over_time(scopenode_audit_rows[1h])
        labels: { severity: critical }
        annotations: { summary: "The audit log has lost rows. Unless it was restored, run scopenode audit verify." }
