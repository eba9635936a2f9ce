version: "3.8"
name: shop
x-logging: &logging
  driver: json-file
  options: {max-size: 50m, max-file: "5"}
x-app: &app
  build:
    context: ./app
    args: ["V=${VERSION:-1}"]
  restart: unless-stopped
  logging: *logging
  secrets: [db_password]
services:
  proxy:
    image: shop-base
    command: nginx -g "daemon off;" -e stderr
    restart: unless-stopped
    ports: ["${HTTP_PORT}:80"]
    volumes: ["./nginx/nginx.conf:/etc/nginx/nginx.conf:ro"]
    depends_on: [web]
    networks: [front]
  web:
    <<: *app
    expose: ["8000"]
    deploy:
      replicas: 3
      resources: {limits: {cpus: "0.5", memory: 256M}}
    depends_on:
      db: {condition: service_healthy}
      redis: {condition: service_started}
      migrate: {condition: service_completed_successfully}
    networks: [front, back]
  worker:
    <<: *app
    command: python3 app.py worker
    healthcheck: {disable: true}
    depends_on: [redis, db]
    networks: [back]
  migrate:
    <<: *app
    command: python3 app.py migrate
    restart: "no"
    depends_on:
      db: {condition: service_healthy}
    networks: [back]
  redis:
    image: shop-base
    command: redis-server --protected-mode no
    restart: unless-stopped
    networks: [back]
  db:
    build: ./db
    restart: unless-stopped
    environment: {POSTGRES_PASSWORD_FILE: /run/secrets/db_password}
    secrets: [db_password]
    volumes: ["pgdata:/var/lib/postgresql/data"]
    networks: [back]
  backup:
    build: ./db
    profiles: [tools]
    restart: "no"
    command: sh -c 'PGPASSWORD=$$(cat /run/secrets/db_password) pg_dump -h db -U shop shop > /backups/shop-$$(date +%s).sql && ls /backups'
    user: root
    secrets: [db_password]
    volumes: ["./backups:/backups"]
    depends_on: [db]
    networks: [back]
networks:
  front:
  back: {internal: true}
volumes:
  pgdata:
secrets:
  db_password: {file: ./secrets/db_password.txt}
