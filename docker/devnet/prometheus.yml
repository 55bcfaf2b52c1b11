global: {scrape_interval: 5s}
rule_files: [alerts.yml]
scrape_configs:
  - job_name: muster
    static_configs:
      - targets: ["validator:9956", "miner-1:9956", "miner-2:9956"]
