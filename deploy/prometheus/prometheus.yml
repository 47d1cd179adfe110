rule_files: [alerts.yml]

scrape_configs:
  - job_name: scopenode
    static_configs:
      - targets: ["127.0.0.1:8080"]
    # Beyond loopback, and in a container, the node speaks only HTTPS:
    # scheme: https
    # tls_config: { ca_file: console.crt }
