# The spans suit rounds of 20 minutes. Scale them with the run's.
groups:
  - name: muster
    rules:
      - alert: MusterDown
        expr: up{job="muster"} == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The node does not answer. See its log."}
      - alert: MusterStalled
        expr: muster_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "The main loop makes no progress. Check the device."}
      - alert: MusterOutOfSync
        expr: muster_in_sync == 0
        for: 45m
        labels: {severity: critical}
        annotations: {summary: "The node lacks the newest state. Run muster doctor."}
      - alert: MusterNeedsOperator
        expr: increase(muster_alerts_total[30m]) > 0
        labels: {severity: critical}
        annotations: {summary: "A fault will not pass by waiting. muster status has the remedy."}
      - alert: MusterFailing
        expr: increase(muster_verdicts_total{status="FAIL"}[2h]) > 1.5
        labels: {severity: critical}
        annotations: {summary: "Updates keep failing. Run muster explain."}
      - alert: MusterNotEarning
        expr: >
          muster_credit_tokens == 0 and muster_paused == 0
          and on (instance) muster_info{role="miner"}
        for: 3h
        labels: {severity: warning}
        annotations: {summary: "The miner gets no credit. Run muster explain."}
      - alert: MusterPortClosed
        expr: muster_reachable == 0
        for: 45m
        labels: {severity: warning}
        annotations: {summary: "No validator can dial the announced port. Run muster doctor."}
      - alert: MusterRoundsVoid
        expr: increase(muster_void_rounds_total[2h]) > 2.5
        labels: {severity: warning}
        annotations: {summary: "Rounds decide nothing. Validators are down, or disagree."}
      - alert: MusterHubFailing
        expr: increase(muster_troubles_total{task="pushing to the Hub"}[10m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "Pushes to the Hub fail. Check the token and the quota."}
      - alert: MusterWeightsNotSet
        expr: >
          increase(muster_weight_settings_total[3h]) == 0
          and on (instance) muster_info{role="validator"}
        for: 3h
        labels: {severity: critical}
        annotations: {summary: "The validator sets no weights. Check its permit."}
