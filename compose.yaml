x-locked-down: &locked-down
  build: .
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  router:
    <<: *locked-down
    # Anonymous access is safe only because the ports are published on loopback.
    # docs/operations.md shows how to open them to a network.
    ports:
      - "127.0.0.1:9003:9003"
      - "127.0.0.1:9004:9004"
    environment:
      ROUTER_ALLOW_ANONYMOUS: "true"
      ROUTER_TOKEN: "${ROUTER_TOKEN:-}"
      ROUTER_SLOTS: "1024"
      ROUTER_QUEUE_MEMORY: 256MiB
    mem_limit: 2g # the whole sum in docs/operations.md, socket buffers included
    ulimits:
      nofile: 2048
    stop_grace_period: 10s
    restart: unless-stopped

  load:
    <<: *locked-down
    profiles: [load]
    depends_on:
      router:
        condition: service_healthy
    entrypoint: [routerctl, load]
    command: [--scenario, queue, --clients, "100"]
    environment:
      ROUTER_SERVER: "router:9003"
      ROUTER_TOKEN: "${ROUTER_TOKEN:-}"
    healthcheck:
      disable: true
    mem_limit: 1g
    ulimits:
      nofile: 2048
