# For `promtool test rules`. Node a has every fault from the first hour on. Node b has none.
rule_files: [../configs/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="muster", instance="a"}', values: 1x60 0x500}
      - {series: 'up{job="muster", instance="b"}', values: 1x60 0x2 1x500}
      - {series: 'muster_info{role="miner", instance="a"}', values: 1x560}
      - {series: 'muster_info{role="validator", instance="v"}', values: 1x560}
      - {series: 'muster_info{role="validator", instance="b"}', values: 1x560}
      - {series: 'muster_info{role="miner", instance="paused"}', values: 1x560}
      - {series: 'muster_healthy{instance="a"}', values: 1x60 0x500}
      - {series: 'muster_healthy{instance="b"}', values: 1x560}
      - {series: 'muster_in_sync{instance="a"}', values: 1x60 0x500}
      - {series: 'muster_in_sync{instance="b"}', values: 1x30 0x30 1x500}
      - {series: 'muster_alerts_total{instance="a"}', values: 0x70 0+1x490}
      - {series: 'muster_alerts_total{instance="b"}', values: 0x100 1x460}
      - {series: 'muster_reachable{instance="a"}', values: 1x60 0x500}
      - {series: 'muster_reachable{instance="b"}', values: 1x560}
      - {series: 'muster_verdicts_total{status="FAIL", instance="a"}', values: 0x60 0+0.05x500}
      - {series: 'muster_verdicts_total{status="FAIL", instance="b"}', values: 0x30 1x530}
      - {series: 'muster_verdicts_total{status="SUCCESS", instance="b"}', values: 0+0.05x560}
      - {series: 'muster_credit_tokens{instance="a"}', values: 9x60 0x500}
      - {series: 'muster_credit_tokens{instance="b"}', values: 0x560}
      - {series: 'muster_credit_tokens{instance="paused"}', values: 0x560}
      - {series: 'muster_paused{instance="a"}', values: 0x560}
      - {series: 'muster_paused{instance="b"}', values: 0x560}
      - {series: 'muster_paused{instance="paused"}', values: 1x560}
      - {series: 'muster_void_rounds_total{instance="a"}', values: 0x60 0+0.05x500}
      - {series: 'muster_void_rounds_total{instance="b"}', values: 0x30 1x530}
      - {series: 'muster_troubles_total{task="pushing to the Hub", instance="a"}', values: 0x60 0+1x500}
      - {series: 'muster_troubles_total{task="pushing to the Hub", instance="b"}', values: 0+1x20 20x540}
      - {series: 'muster_weight_settings_total{instance="a"}', values: 0x560}
      - {series: 'muster_weight_settings_total{instance="v"}', values: 0+1x60 60x500}
      - {series: 'muster_weight_settings_total{instance="b"}', values: 0+0.05x560}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 63m
        exp_samples: []
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 9h
        exp_samples:
          - {labels: '{alertname="MusterDown", instance="a"}', value: 1}
          - {labels: '{alertname="MusterStalled", instance="a"}', value: 1}
          - {labels: '{alertname="MusterOutOfSync", instance="a"}', value: 1}
          - {labels: '{alertname="MusterNeedsOperator", instance="a"}', value: 1}
          - {labels: '{alertname="MusterFailing", instance="a"}', value: 1}
          - {labels: '{alertname="MusterNotEarning", instance="a"}', value: 1}
          - {labels: '{alertname="MusterPortClosed", instance="a"}', value: 1}
          - {labels: '{alertname="MusterRoundsVoid", instance="a"}', value: 1}
          - {labels: '{alertname="MusterHubFailing", instance="a"}', value: 1}
          - {labels: '{alertname="MusterWeightsNotSet", instance="v"}', value: 1}
