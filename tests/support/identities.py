"""A cluster's CA, and hosts' identity folders, made without any agent."""

import secrets
import time

from msgspec.structs import replace

from serviced_sched.model.identity import HostIdentity, Trust
from serviced_sched.security import certificates
from serviced_sched.security.identity_folder import Enrolment, IdentityFolder
from serviced_sched.security.keyring import Keyring, new_key
from serviced_sched.security.private_files import write_private


class Issuer:
    def __init__(self):
        self.secret_key = new_key()
        self.keyring = Keyring([self.secret_key], "test")
        self.authority = certificates.new_authority("hosts", self.keyring, time.time())

    def enrol(self, data_dir, name, role="worker", *, schedulers=(), life=3600, now=None):
        """Writes the host's folder. Returns it, and the record that the store should hold."""
        now, authority = now or time.time(), self.authority
        trust = Trust(authority.signing, authority.ids)
        identity = HostIdentity(
            name, secrets.token_hex(8), role, ("127.0.0.1",), expires=now + life, trust=trust
        )
        key, folder = certificates.new_private_key(), IdentityFolder(data_dir, name)
        certificate = certificates.issue_host_certificate(
            authority.signer, self.keyring, certificates.signing_request(key), identity, now, life
        )
        folder.save_cas(authority.bundle)
        folder.save_certificate(key, certificate)
        if role == "scheduler":
            write_private(folder.secret_key_file, self.secret_key)
        folder.save_enrolment(Enrolment(role, tuple(schedulers)))
        return folder, replace(identity, keys=(folder.holder().key,))
