"""How each command is typically written. Its help shows them all, and a usage error the first."""

PROGRAM = "serviced-sched"

# Each belongs to the command that its first words name. A group shows its subcommands' first.
_EXAMPLES = """
init --zookeeper zk1:2181 --max-running-jobs 10
up shop.yaml --hosts 3
up .  # this folder's Compose file
agent --config /etc/serviced-sched/agent.yaml
agent --zookeeper zk1:2181 --listen 10.0.0.5:4980 --role worker
doctor
doctor --server 10.0.0.5
doctor --host a1 --host b7  # test the network between these
network serve --config /etc/serviced-sched/agent.yaml
network remove --config /etc/serviced-sched/agent.yaml
backup cluster.backup
backup cluster.backup --zookeeper zk1:2181  # with no agent
restore cluster.backup --zookeeper zk1:2181 --dry-run
config list
config get auto-rebalance
config set auto-rebalance yes
plan shop.yaml
plan .  # this folder's Compose file
plan --without zone=a  # what losing that zone would do
apply shop.yaml --wait
apply compose.yaml prod.yaml --app shop --prune
convert compose.yaml > shop.yaml
schema > serviced-sched.schema.json
scale web 5 --wait
start web --wait
start --app shop
stop web --wait
stop --app shop
pause web
restart web --wait
hold web
release web
remove web --wait
remove --app shop
history web
rollback web --wait
rollback web --to 2 --dry-run
cordon host-1 host-2
uncordon host-1
drain host-1 --dry-run
drain host-1 --wait
remove-host host-1
reschedule web/0 --to host-2 --wait
declare-dead host-1 --dry-run
score
rebalance --dry-run
rebalance --max-moves 10 --wait
jobs list --state running
jobs show 12
jobs watch 12
jobs cancel 12
jobs priority 12 high
jobs filters list
jobs filters add pause --reason 'year-end freeze'
jobs filters add rate-limit --limit 2 --when 'kind = drain'
jobs filters remove 1
brake list
brake release --dry-run
ps
ps web  # also says why each is on its host
ps --state pending -o json
explain web/0
services --app shop
hosts
hosts --state unreachable
status
dashboard
snapshot > cluster.yaml
check
check --lose zone
capacity web
capacity --cpu 2 --memory 4G
logs web --follow
logs web/0 --tail 20
events --follow
events --tail 20
token create shop-ci --role operator --app shop --expires 30d
token list
token revoke shop-ci
token whoami
grant list
grant set shop --pool web --cpu 8 --memory 16G
grant set shop --unset memory
grant remove shop
secret list --app shop
secret set shop.db-password  # asks for the value
secret set shop.tls-key --file tls.key
secret create shop.db-password
secret remove shop.db-password
secret keygen > secret-key
secret rekey
volume list --app shop
volume adopt pgdata
volume adopt pgdata --host host-2
volume remove shop.pgdata
volume remove state --index 2 --yes
schedule list
schedule add night stop --app shop --cron '0 22 * * *'
schedule add sale scale web --instances 12 --at +2h
schedule create soon restart web --at +10m
schedule remove night
"""
_FIRST_STEPS = ("up", "ps", "apply", "logs")


def examples_of(path: list[str], subcommands: list[str]) -> list[str]:
    """`path` is the command's words, without the program's name."""
    if subcommands:
        words = subcommands if path else _FIRST_STEPS
        return [line for word in words for line in examples_of([*path, word], [])[:1]]
    lines = _EXAMPLES.strip().splitlines()
    return [f"{PROGRAM} {line}" for line in lines if line.split()[: len(path)] == path]
