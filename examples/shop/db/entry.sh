# Creates the database on the first start, then runs PostgreSQL.
set -e
if [ ! -s "$PGDATA/PG_VERSION" ]; then
    initdb --no-sync --username=shop --pwfile="$POSTGRES_PASSWORD_FILE" \
        --auth-host=scram-sha-256 --auth-local=trust
    echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
    echo 'create database shop' | postgres --single postgres
fi
exec postgres -c listen_addresses='*'
