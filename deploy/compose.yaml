# A node with PostgreSQL, Redis and workers. docs/operations.md tells how to set the passwords and start it.
name: scopenode

x-scopenode: &scopenode
  build: &build
    context: ..
    dockerfile: deploy/Dockerfile
  environment: &environment
    SCOPENODE_CONFIG: /etc/scopenode/scopenode.toml
    SCOPENODE_SPOOL_DIR: /var/spool/scopenode
    SCOPENODE_DATABASE_URL: postgresql://scopenode:${POSTGRES_PASSWORD:?set it in deploy/.env}@postgres/scopenode
    SCOPENODE_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis/0
    # Results and logs carry local time. Without TZ, a container takes the zone of its host.
    TZ: ${TZ:-/etc/scopenode/localtime}
  configs:
    - { source: settings, target: /etc/scopenode/scopenode.toml }
    - { source: localtime, target: /etc/scopenode/localtime }
  # The settings file keeps its owner and mode from the host, so the container's user joins its group.
  group_add: ["${SETTINGS_GID:-10001}"]
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_started }
  init: true
  restart: unless-stopped
  stop_grace_period: 60s
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  logging: &logging { driver: local } # It rotates.

x-worker: &worker
  <<: *scopenode
  command: [celery, -A, workers, worker]
  volumes: [spool:/var/spool/scopenode]
  networks: [back]

services:
  node:
    <<: *scopenode
    volumes:
      - data:/var/lib/scopenode
      - spool:/var/spool/scopenode
    networks: [back, front]
    # A peer on the host is reached at the gateway, and its calls to a loopback port come from there.
    extra_hosts: ["docker-host:${SUBNET:-172.30.112}.1"]
    ports:
      - ${LISTEN:-127.0.0.1}:11112:11112
      - ${LISTEN:-127.0.0.1}:8080:8080
      - ${LISTEN:-127.0.0.1}:2575:2575  # HL7, once the settings have hl7_port = 2575.
    healthcheck:
      # Unverified, since the hospital's certificate does not name loopback.
      test:
        - CMD
        - python
        - -c
        - import httpx; httpx.get("https://127.0.0.1:8080/healthz", verify=False, trust_env=False).raise_for_status()
      start_period: 30s

  worker:
    <<: *worker

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      <<: *build
      # This build has CUDA 13.0, and needs NVIDIA's driver 580 or later.
      args: { TORCH_INDEX: "https://pypi.org/simple" }
    deploy:
      resources:
        reservations:
          devices:
            - { driver: nvidia, device_ids: ["0"], capabilities: [gpu] }

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: scopenode
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in deploy/.env}
    # By default an error's log entry quotes the row, which names the patient.
    command: [postgres, -c, log_error_verbosity=terse]
    volumes: [ledger:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=scopenode]
      interval: 3s
      start_period: 60s
    networks: [back]
    restart: unless-stopped
    logging: *logging

  redis:
    image: redis:7.2
    # It keeps nothing: a message only wakes a worker.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in deploy/.env}"]
    networks: [back]
    restart: unless-stopped
    logging: *logging

  orthanc:
    profiles: [trial]
    build: trial
    configs:
      - { source: orthanc, target: /etc/orthanc.json }
    volumes: [pacs:/var/lib/orthanc/storage]
    networks: [front]
    ports: [127.0.0.1:8042:8042]

  ohif:
    profiles: [trial]
    build: ohif
    depends_on: [orthanc]
    networks: [front]
    ports: [127.0.0.1:3000:8080]

configs:
  settings:
    file: ${SETTINGS:-scopenode.toml}
  localtime:
    file: /etc/localtime
  orthanc:
    content: |
      {
        "DicomAet": "ORTHANC",
        "StorageDirectory": "/var/lib/orthanc/storage",
        "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"],
        "RemoteAccessAllowed": true,
        "AuthenticationEnabled": true,
        "RegisteredUsers": { "trial": "${ORTHANC_PASSWORD:?set it in deploy/.env}" },
        "DicomAlwaysAllowStore": false,
        "DicomModalities": { "scopenode": { "AET": "SCOPENODE", "Host": "node", "Port": 11112 } }
      }

networks:
  back: { internal: true }
  front:
    ipam:
      config:
        - subnet: ${SUBNET:-172.30.112}.0/24
          gateway: ${SUBNET:-172.30.112}.1

volumes:
  data:
  spool:
  ledger:
  pacs:
