"""Makes keys and CAs, and issues certificates. Everything is PEM text, and the keys are P-256."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import sha256
from ipaddress import ip_address
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from msgspec.structs import replace

from serviced_sched.model.errors import BadInput
from serviced_sched.model.identity import (
    CA,
    SCHEDULER_NAME,
    Authority,
    HostIdentity,
    Purpose,
    ca_name_prefix,
    tls_name,
)
from serviced_sched.model.joining import Proof
from serviced_sched.security.keyring import Keyring

CA_LIFE = 20 * 365 * 86400.0
# A certificate is valid from this long before it was issued, for hosts whose clocks are behind.
CLOCK_SKEW = 3600.0
# Every certificate from ZooKeeper's CA has this subject, which ZooKeeper makes its superuser.
ZOOKEEPER_USER = "scheduler"

_CROSS_CERTIFICATES = 8  # A client may miss this many rotations.
_KEY_OWNER = "@ca"  # No app can have this name, so a CA's key cannot be passed off as a secret.
_PEM = serialization.Encoding.PEM


class Holder(NamedTuple):
    """What a host's certificate says."""

    name: str
    identity: str  # the id of its `HostIdentity`
    issuer: str  # the id of the CA
    issued: float
    expires: float
    key: str  # the id of its public key
    names: frozenset[x509.GeneralName]  # the DNS names and IP addresses that it lists


def new_private_key() -> str:
    return _key_to_pem(ec.generate_private_key(ec.SECP256R1()))


def signing_request(private_key: str) -> str:
    """Returns a request that holds only the public key. The issuer chooses everything else."""
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    return builder.sign(_load_key(private_key), SHA256()).public_bytes(_PEM).decode()


def new_authority(purpose: Purpose, keyring: Keyring, now: float) -> Authority:
    ca = new_ca(purpose, keyring, now)
    return Authority(purpose, (ca,), ca.id)


def new_ca(purpose: Purpose, keyring: Keyring, now: float, previous: CA | None = None) -> CA:
    key = ec.generate_private_key(ec.SECP256R1())
    ca_id = key_id(key.public_key())
    subject = _name(ca_name_prefix(purpose) + ca_id[:12])
    builder = _ca_builder(subject, key.public_key(), now)
    chain = []
    if previous:
        chain = [
            _sign_as(builder, previous, keyring),
            *cas_by_id(previous.cross_certificate).values(),
        ]
    return CA(
        ca_id,
        _sign(builder, subject, key),
        keyring.seal(_KEY_OWNER, ca_id, _key_to_pem(key).encode()),
        "".join(chain[: _CROSS_CERTIFICATES if purpose == "hosts" else 1]),
    )


def open_key(ca: CA, keyring: Keyring) -> str:
    """Returns the CA's private key. Raises Blocked if the keyring cannot decrypt it."""
    return keyring.open(f"{_KEY_OWNER}.{ca.id}", ca.key).decode()


def reseal(authority: Authority, keyring: Keyring) -> Authority:
    """Returns the authority with all its private keys encrypted with the keyring's first key."""
    cas = (
        ca
        if ca.key.key_id == keyring.sealing_id
        else replace(ca, key=keyring.seal(_KEY_OWNER, ca.id, open_key(ca, keyring).encode()))
        for ca in authority.cas
    )
    return replace(authority, cas=tuple(cas))


def issue_host_certificate(
    ca: CA, keyring: Keyring, request: str, host: HostIdentity, now: float, life: float
) -> str:
    """Returns the certificate, followed by the CA's cross certificates if it has any."""
    subject = x509.Name(
        [
            x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, host.role),
            x509.NameAttribute(NameOID.SERIAL_NUMBER, host.id),
            x509.NameAttribute(NameOID.COMMON_NAME, host.name),
        ]
    )
    builder = _leaf_builder(subject, _requested_key(request), _names_of(host), now, life)
    return _sign_as(builder, ca, keyring) + ca.cross_certificate


def issue_zookeeper_certificate(
    ca: CA, keyring: Keyring, request: str, addresses: Iterable[str], now: float, life: float
) -> str:
    """Returns a certificate for a scheduler's ZooKeeper member, and for its agent as a client."""
    builder = _leaf_builder(_name(ZOOKEEPER_USER), _requested_key(request), addresses, now, life)
    return _sign_as(builder, ca, keyring)


def listed_names(host: HostIdentity) -> frozenset[x509.GeneralName]:
    """Returns the `Holder.names` of a certificate that is issued for this identity."""
    return frozenset(map(_alternative_name, _names_of(host)))


def holder_of(certificate: str) -> Holder:
    return read_holder(x509.load_pem_x509_certificate(certificate.encode()))


def read_holder(certificate: x509.Certificate) -> Holder:
    """Reads a certificate that one of the cluster's CAs issued. It does not verify it."""
    subject = {each.oid: str(each.value) for each in certificate.subject}
    issuer = certificate.extensions.get_extension_for_class(x509.AuthorityKeyIdentifier).value
    return Holder(
        subject[NameOID.COMMON_NAME],
        subject.get(NameOID.SERIAL_NUMBER, ""),
        (issuer.key_identifier or b"").hex(),
        certificate.not_valid_before_utc.timestamp() + CLOCK_SKEW,
        certificate.not_valid_after_utc.timestamp(),
        key_id(certificate.public_key()),
        frozenset(
            certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        ),
    )


def cas_by_id(bundle: str) -> dict[str, str]:
    """Returns each certificate in some PEM text, by the id of its key. Bad text has none."""
    try:
        found = x509.load_pem_x509_certificates(bundle.encode())
        return {key_id(each.public_key()): to_pem(each) for each in found}
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        return {}


def make_proof(private_key: str, text: str) -> Proof:
    key = _load_key(private_key)
    public = key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return Proof(public.decode(), key.sign(text.encode(), ec.ECDSA(SHA256())))


def verify_proof(proof: Proof, text: str) -> str:
    """Returns the id of the key that signed the text."""
    with suppress(ValueError, UnsupportedAlgorithm, InvalidSignature):
        key = serialization.load_pem_public_key(proof.public_key.encode())
        if isinstance(key, ec.EllipticCurvePublicKey):
            key.verify(proof.signature, text.encode(), ec.ECDSA(SHA256()))
            return key_id(key)
    raise BadInput("the proof of this host's earlier key is not valid")


def requested_key_id(request: str) -> str:
    return key_id(_requested_key(request))


def to_pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(_PEM).decode()


def key_id(key: CertificatePublicKeyTypes) -> str:
    encoding, form = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    return sha256(key.public_bytes(encoding, form)).hexdigest()


def _names_of(host: HostIdentity) -> list[str]:
    shared = [SCHEDULER_NAME] if host.role == "scheduler" else []
    return [tls_name(host.name), *host.addresses, *shared]


def new_standalone_ca(now: float) -> tuple[str, str]:
    """Returns the certificate and the key of a CA that is kept outside the store."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = _name(f"serviced-sched standalone CA {key_id(key.public_key())[:12]}")
    return _sign(_ca_builder(subject, key.public_key(), now), subject, key), _key_to_pem(key)


def issue_standalone_certificate(
    ca: str, ca_key: str, private_key: str, names: Iterable[str], now: float
) -> str:
    """Returns a certificate that lasts as long as a CA, since nothing would renew it."""
    key = _load_key(private_key).public_key()
    builder = _leaf_builder(_name("serviced-sched"), key, names, now, CA_LIFE)
    return _sign(builder, x509.load_pem_x509_certificate(ca.encode()).subject, _load_key(ca_key))


def lists_all(certificate: bytes, names: Iterable[str]) -> bool:
    """Returns False for a certificate that lacks one of these names, or cannot be read."""
    try:
        extensions = x509.load_pem_x509_certificate(certificate).extensions
        listed = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return False
    return set(map(_alternative_name, names)) <= set(listed)


def _ca_builder(
    subject: x509.Name, key: CertificatePublicKeyTypes, now: float
) -> x509.CertificateBuilder:
    return (
        _builder(subject, key, now, CA_LIFE)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(_key_usage(signs_certificates=True), critical=True)
    )


def _requested_key(request: str) -> CertificatePublicKeyTypes:
    try:
        parsed = x509.load_pem_x509_csr(request.encode())
        key = parsed.public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise BadInput("the signing request is not in PEM format") from None
    is_p256 = isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)
    if not (is_p256 and parsed.is_signature_valid):
        raise BadInput("the signing request must be for a P-256 key, and be signed with that key")
    return key


def _leaf_builder(
    subject: x509.Name,
    key: CertificatePublicKeyTypes,
    names: Iterable[str],
    now: float,
    life: float,
) -> x509.CertificateBuilder:
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    listed = x509.SubjectAlternativeName(map(_alternative_name, dict.fromkeys(names)))
    return (
        _builder(subject, key, now, life)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_key_usage(signs_certificates=False), critical=True)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .add_extension(listed, critical=False)
    )


def _builder(
    subject: x509.Name, key: CertificatePublicKeyTypes, now: float, life: float
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.fromtimestamp(now - CLOCK_SKEW, UTC))
        .not_valid_after(datetime.fromtimestamp(now + life, UTC))
        .add_extension(x509.SubjectKeyIdentifier(bytes.fromhex(key_id(key))), critical=False)
    )


def _sign_as(builder: x509.CertificateBuilder, ca: CA, keyring: Keyring) -> str:
    issuer = x509.load_pem_x509_certificate(ca.certificate.encode()).subject
    return _sign(builder, issuer, _load_key(open_key(ca, keyring)))


def _sign(
    builder: x509.CertificateBuilder, issuer: x509.Name, key: ec.EllipticCurvePrivateKey
) -> str:
    issuer_id = x509.AuthorityKeyIdentifier(bytes.fromhex(key_id(key.public_key())), None, None)
    builder = builder.issuer_name(issuer).add_extension(issuer_id, critical=False)
    return builder.sign(key, SHA256()).public_bytes(_PEM).decode()


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _alternative_name(text: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(text))
    except ValueError:
        return x509.DNSName(text)


def _load_key(pem: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def _key_to_pem(key: ec.EllipticCurvePrivateKey) -> str:
    form, encryption = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return key.private_bytes(_PEM, form, encryption).decode()
