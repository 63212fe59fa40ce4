# The scaled-out service: the API, two workers, PostgreSQL, Redis and an S3 server. See docs/service.md.
#
#     for name in POSTGRES REDIS S3; do echo "${name}_PASSWORD=$(openssl rand -hex 24)"; done >>.env
#     chmod 600 .env
#     docker compose run --build --rm first-token
#     docker compose up --build --detach
#
# Only the API is published. The service's other settings go in .env too.

# Compose stops here if a password is missing.
x-passwords:
  - ${POSTGRES_PASSWORD:?set it in .env, as the top of docker-compose.yml shows}
  - ${REDIS_PASSWORD:?set it in .env, as the top of docker-compose.yml shows}
  - ${S3_PASSWORD:?set it in .env, as the top of docker-compose.yml shows}

x-kiln: &kiln
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  env_file: [{ path: .env, required: false }]
  environment: # These override .env. To use other stores, change them here.
    KILN_DATABASE_URL: postgresql://kiln:${POSTGRES_PASSWORD}@postgres:5432/kiln
    KILN_BROKER_URL: redis://:${REDIS_PASSWORD}@redis:6379/0
    KILN_FILES_URL: s3://kiln/files
    AWS_ENDPOINT: http://s3:8333
    AWS_ALLOW_HTTP: "true"
    AWS_ACCESS_KEY_ID: kiln
    AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD}

x-servers: &servers
  postgres: { condition: service_healthy }
  redis: { condition: service_healthy }
  s3-relay: { condition: service_healthy }

services:
  # The API listens beyond loopback only once there is a token. This makes one, once, and prints it on the terminal of
  # `docker compose run`. The profile keeps it out of `up`, and no log keeps what it prints.
  first-token:
    <<: *kiln
    command: [token, create, --first, --operator, --name, first]
    profiles: [setup]
    logging: { driver: none }
    restart: "no"
    depends_on: *servers

  api:
    <<: *kiln
    command: [serve, --no-worker, --host, 0.0.0.0]
    ports: ["127.0.0.1:8000:8000"] # Put a proxy with TLS in front of it, as docs/http.md shows.
    depends_on: *servers
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 30s

  worker:
    <<: *kiln
    command: [worker]
    stop_grace_period: 30m # Running jobs finish first, and this is their time limit.
    volumes: ["toolchain:/cache"] # Some targets' libc takes a minute to build.
    mem_limit: ${WORKER_MEMORY:-8g} # A worker fits its compiles into this. Without it, each would plan on the whole machine.
    deploy: { replicas: 2 }
    depends_on: *servers
    healthcheck:
      test: [CMD, kiln, worker, --check]
      interval: 30s
      start_period: 30s

  postgres:
    image: postgres:15-alpine
    restart: unless-stopped
    environment:
      POSTGRES_USER: kiln
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    volumes: ["records:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=kiln]
      interval: 5s

  redis:
    image: redis:7-alpine
    # A lost message loses no job, so nothing here needs to last.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD}"]
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: [CMD, redis-cli, -e, -p, "6379", ping]
      interval: 5s

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only its S3 port asks for a password, and it cannot open that without also opening a gRPC port on which anybody
    # may add a key. So it has no network, and s3-relay passes requests on to its socket.
    network_mode: none
    command: # The first write makes the bucket.
      - server
      - -dir=/data
      - -s3
      - -s3.localSocket=/data/s3.sock
      - -s3.port.iceberg=0
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumePreallocate=false # The image turns this on, and each of many volumes then takes 1 GiB at once.
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    restart: unless-stopped
    environment:
      AWS_ACCESS_KEY_ID: kiln
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD}
    volumes: ["files:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 30s

  s3-relay:
    image: alpine/socat:1.8.0.3
    command: ["-b", "65536", "TCP-LISTEN:8333,fork,reuseaddr,nodelay,backlog=1024", "UNIX-CONNECT:/data/s3.sock"]
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    cap_add: [DAC_OVERRIDE] # The socket belongs to SeaweedFS's user.
    networks: { default: { aliases: [s3] } }
    volumes: ["files:/data:ro"]
    depends_on:
      s3: { condition: service_healthy }
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s

volumes:
  records:
  files:
  toolchain:
