"""The federation's certificate authority, and each party's TLS key. A private key never leaves its folder."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.asymmetric.types import CertificateIssuerPrivateKeyTypes as PrivateKey
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes as PublicKey
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedids.core.errors import FedidsError
from fedids.core.records import Refused
from fedids.core.storage import write_file
from fedids.federation.transports.flare.workspace import SERVER_IDENTITY, Credentials

PARTY_LIFETIME = timedelta(days=730)
ROOT_LIFETIME = timedelta(days=3650)
RENEWAL_PERIOD = PARTY_LIFETIME / 2
"""A certificate is renewed this long before it ends, so a party may be away for a year."""
WARNING_PERIOD = timedelta(days=60)

_PEM = serialization.Encoding.PEM
_CLOCK_SLACK = timedelta(days=1)


def credentials_of(folder: Path) -> Credentials:
    return Credentials(folder / "tls/root.pem", folder / "tls/certificate.pem", folder / "tls/private.key")


def create_authority(folder: Path, federation: str) -> bytes:
    """Make the root certificate and its key in the coordinator's folder."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = _subject(f"{federation} authority"[-64:])
    usage = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    root = (
        _draft(subject, subject, key.public_key(), ROOT_LIFETIME)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA256())
        .public_bytes(_PEM)
    )
    _save_key(folder / "tls/authority.key", key)
    write_file(credentials_of(folder).root, root)
    return root


def signing_request(folder: Path, name: str) -> bytes:
    """Ask for a certificate for this folder's TLS key, which is made on the first call."""
    path = credentials_of(folder).key
    if not path.exists():
        _save_key(path, rsa.generate_private_key(65537, 3072))
    builder = x509.CertificateSigningRequestBuilder().subject_name(_subject(name))
    return builder.sign(_load_key(path), hashes.SHA256()).public_bytes(_PEM)


def issue(folder: Path, name: str, request: bytes, lifetime: timedelta = PARTY_LIFETIME) -> bytes:
    """Issue a certificate for `name`.

    Only the key comes from the request, and only the coordinator may serve.
    """
    return _certify(folder, name, requested_key(name, request), lifetime).public_bytes(_PEM)


def requested_key(name: str, request: bytes) -> rsa.RSAPublicKey:
    try:
        parsed = x509.load_pem_x509_csr(request)
        key = parsed.public_key()
    except (ValueError, UnsupportedAlgorithm) as error:
        raise Refused(f"the certificate request of {name} is damaged. Ask for a new one.") from error
    if not (parsed.is_signature_valid and isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048):
        raise Refused(f"the certificate request of {name} was not made by `fedids federation join`")
    return key


def issue_for_secret(folder: Path, name: str, secret: bytes, lifetime: timedelta) -> tuple[bytes, int]:
    """Issue a certificate that whoever knows `secret` can use, and return it with its serial number."""
    key = ed25519.Ed25519PrivateKey.from_private_bytes(secret)
    certificate = _certify(folder, name, key.public_key(), lifetime)
    return certificate.public_bytes(_PEM), certificate.serial_number


def save_key_for_secret(path: Path, secret: bytes) -> None:
    _save_key(path, ed25519.Ed25519PrivateKey.from_private_bytes(secret))


def _certify(folder: Path, name: str, key: PublicKey, lifetime: timedelta) -> x509.Certificate:
    root, authority = load_certificate(credentials_of(folder).root), _load_key(folder / "tls/authority.key")
    purpose = ExtendedKeyUsageOID.SERVER_AUTH if name == SERVER_IDENTITY else ExtendedKeyUsageOID.CLIENT_AUTH
    return (
        _draft(_subject(name), root.subject, key, lifetime)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(authority, hashes.SHA256())
    )


def install(folder: Path, certificate: bytes) -> None:
    """Keep a certificate, if it is for this folder's key and from this folder's federation."""
    credentials = credentials_of(folder)
    try:
        parsed = x509.load_pem_x509_certificate(certificate)
        parsed.verify_directly_issued_by(load_certificate(credentials.root))
    except (ValueError, TypeError, InvalidSignature) as error:
        raise FedidsError(f"the certificate is not from the federation of {folder}") from error
    if parsed.public_key() != _load_key(credentials.key).public_key():
        raise FedidsError(
            f"the certificate is not for the key in {folder}. Send this folder's request again."
        )
    write_file(credentials.certificate, certificate)


def is_due(folder: Path) -> bool:
    return (
        load_certificate(credentials_of(folder).certificate).not_valid_after_utc
        < datetime.now(UTC) + RENEWAL_PERIOD
    )


def expiry_warnings(folder: Path) -> Iterator[str]:
    """Yield a sentence for each certificate that ends soon, and raise an error if one has ended."""
    credentials = credentials_of(folder)
    remedies = {
        credentials.certificate: "It renews itself while it is valid and the party is connected. After that, "
        "ask for a new invitation, and run `fedids federation join` with it.",
        credentials.root: "The federation needs a new authority.",
    }
    for path, remedy in remedies.items():
        end = load_certificate(path).not_valid_after_utc
        if end < datetime.now(UTC):
            raise FedidsError(f"{path} expired on {end:%Y-%m-%d}. {remedy}")
        if end < datetime.now(UTC) + WARNING_PERIOD:
            yield f"{path} expires on {end:%Y-%m-%d}. {remedy}"


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _draft(
    subject: x509.Name,
    issuer: x509.Name,
    key: PublicKey,
    lifetime: timedelta,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    serial = x509.random_serial_number()
    builder = x509.CertificateBuilder(issuer, subject, key, serial)
    return builder.not_valid_before(now - _CLOCK_SLACK).not_valid_after(now + lifetime)


def load_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except ValueError as error:
        raise FedidsError(f"{path} is damaged. Restore it from a backup.") from error


def _load_key(path: Path) -> PrivateKey:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None, unsafe_skip_rsa_key_validation=True)
    except ValueError as error:
        raise FedidsError(f"{path} is damaged. Restore it from a backup.") from error
    assert isinstance(key, rsa.RSAPrivateKey | ec.EllipticCurvePrivateKey)
    return key


def _save_key(path: Path, key: PrivateKey) -> None:
    content = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    write_file(path, content, private=True)
