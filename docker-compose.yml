# The API, two workers and Redis. The jobs' records and files are on a volume that the API and the workers share.
#
#     docker compose up --build --scale worker=4

x-kiln: &kiln
  build: .
  init: true
  restart: unless-stopped
  environment:
    KILN_BROKER_URL: redis://redis:6379/0
  volumes:
    - data:/data
  depends_on:
    redis:
      condition: service_healthy

services:
  api:
    <<: *kiln
    command: [serve, --no-worker, --host, 0.0.0.0]
    ports:
      - 127.0.0.1:8000:8000 # The service has no access control of its own.
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 30s

  worker:
    <<: *kiln
    command: [worker]
    stop_grace_period: 5m # Running jobs finish first.
    deploy:
      replicas: 2

  redis:
    image: redis:7-alpine
    command: [redis-server, --save, ""] # A lost message loses no job, so nothing here needs to last.
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

volumes:
  data:
