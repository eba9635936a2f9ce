"""Relates a backup's encrypted records, which are secrets and CAs, to the keys that open them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from serviced_sched.model.errors import Blocked
from serviced_sched.model.identity import Authority
from serviced_sched.model.secret import SealedSecret
from serviced_sched.security.keyring import Keyring
from serviced_sched.store import layout
from serviced_sched.store.interface import folder_of
from serviced_sched.store.records import AUTHORITIES, SECRETS


def has_ca(records: Mapping[str, bytes]) -> bool:
    return AUTHORITIES.key("hosts") in records


def missing_key_ids(records: Mapping[str, bytes], keys: Sequence[str]) -> set[str]:
    """Returns the ids of the keys that the records need, and that are not among `keys`."""
    needed = set()
    for _, value in _encrypted_records(records):
        sealed = [ca.key for ca in value.cas] if isinstance(value, Authority) else [value]
        needed |= {each.key_id for each in sealed}
    return needed - Keyring(keys, "").ids


def reencrypt(
    records: Mapping[str, bytes], old_keys: Sequence[str], new_keys: Sequence[str]
) -> dict[str, bytes]:
    """Returns the records, with those that only an old key opens encrypted with the new one."""
    old, new = Keyring(old_keys, ""), Keyring(new_keys, "")

    def convert(sealed: SealedSecret) -> SealedSecret:
        if sealed.key_id not in new.ids:
            with suppress(Blocked):  # It is damaged, or the backup lacks its key too.
                fresh = new.seal(sealed.app, sealed.name, old.open(sealed.key, sealed))
                return replace(sealed, ciphertext=fresh.ciphertext, key_id=fresh.key_id)
        return sealed

    result = dict(records)
    for key, value in _encrypted_records(records):
        converted = (
            replace(value, cas=tuple(replace(ca, key=convert(ca.key)) for ca in value.cas))
            if isinstance(value, Authority)
            else convert(value)
        )
        if converted != value:
            result[key] = layout.encode(converted)
    return result


def _encrypted_records(
    records: Mapping[str, bytes],
) -> Iterator[tuple[str, SealedSecret | Authority]]:
    for key, data in records.items():
        with suppress(layout.CorruptRecord):
            if folder_of(key) == SECRETS.folder:
                yield key, layout.decode_checked(key, data, SECRETS)
            elif folder_of(key) == AUTHORITIES.folder:
                yield key, layout.decode_checked(key, data, AUTHORITIES)
