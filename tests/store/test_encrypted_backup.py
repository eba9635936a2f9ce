"""The encrypted backup file."""

import io
import json
from base64 import b64encode
from hashlib import sha256

import pytest

from serviced_sched.model.errors import BadInput
from serviced_sched.store import layout
from serviced_sched.store.backup import Backup, decode, encode, encrypt

PHRASE = "caf\u00e9 horse battery"
KEYS = ("k" * 64, "o" * 64)
RECORDS = {layout.CLUSTER: b'{"id":"abc","format":2}', "services/shop.web": b"PASSWORD=hunter2"}
BACKUP = Backup(RECORDS, 3, "2026-01-01T00:00:00", "1")


@pytest.fixture(scope="module")
def data():
    return encrypt(BACKUP, KEYS, PHRASE)


def opened(data, phrase=PHRASE):
    return decode(io.BytesIO(data), "f", lambda: phrase)


def forged(data, line, change):
    """Changes one line, and corrects the checksum, as anyone can."""
    lines = [json.loads(each) for each in data.splitlines()[:-1]]
    change(lines[line])
    body = "".join(json.dumps(each, separators=(",", ":")) + "\n" for each in lines).encode()
    return body + json.dumps({"sha256": sha256(body).hexdigest()}).encode()


def test_only_the_clusters_id_is_readable_without_the_passphrase(data):
    header, cluster, rest, _ = map(json.loads, data.splitlines())
    assert header.keys() == {"serviced_sched_backup", "taken", "version", "encryption"}
    assert cluster == {"key": layout.CLUSTER, "data": b64encode(RECORDS[layout.CLUSTER]).decode()}
    assert rest.keys() == {"encrypted"}
    assert opened(forged(data, 0, dict)) == BACKUP._replace(keys=KEYS)


def test_a_plain_file_never_holds_the_keys():
    assert encode(BACKUP._replace(keys=KEYS)) == encode(BACKUP)


def test_the_file_and_the_phrase_may_be_saved_as_editors_do(data):
    resaved = b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") + b"\r\n"
    assert opened(resaved, "cafe\u0301 horse battery\r\n").records == RECORDS


def test_a_wrong_passphrase_is_told_from_damage(data):
    with pytest.raises(BadInput, match="f: the passphrase is wrong"):
        opened(data, "another phrase altogether")
    for damaged in (data[:-40], data.replace(b'"encrypted":"', b'"encrypted":"AAAA')):
        with pytest.raises(BadInput, match=r"cut short|checksum does not match"):
            decode(io.BytesIO(damaged), "f", lambda: pytest.fail("it asked for the passphrase"))


@pytest.mark.parametrize(
    ("line", "change"), [(0, {"taken": "2030"}), (1, {"data": "e30="}), (2, {"encrypted": ""})]
)
def test_no_line_can_be_forged(data, line, change):
    with pytest.raises(BadInput, match="someone has altered the file"):
        opened(forged(data, line, lambda fields: fields.update(change)))


@pytest.mark.parametrize(
    "change",
    [{"log2_n": 19}, {"log2_n": -1}, {"r": 2**20}, {"p": 5}, {"nonce": ""}, {"method": "none"}],
)
def test_costly_or_unknown_parameters_are_refused_before_any_work(data, change):
    hostile = forged(data, 0, lambda header: header["encryption"].update(change))
    with pytest.raises(BadInput, match="altered or damaged"):
        decode(io.BytesIO(hostile), "f", lambda: pytest.fail("it asked for the passphrase"))


@pytest.mark.parametrize("phrase", ["", "short" + " " * 20, "two long lines\nof a passphrase"])
def test_a_weak_or_untypable_passphrase_is_refused(phrase):
    with pytest.raises(BadInput, match="one line of at least 12"):
        encrypt(BACKUP, KEYS, phrase)
