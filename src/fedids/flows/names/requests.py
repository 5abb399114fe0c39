"""Works out which host a web request asks for, whether it sent a body, and whether it fetched a program."""

import polars as pl

from fedids.flows.format import NO_NUMBER, NO_TEXT, Columns

SENDING_METHODS = ["POST", "PUT"]

_HTTPS_PORT = 443
_AUTHORITY = r"^[A-Za-z][A-Za-z0-9+.-]*://(?:[^/?#]*@)?([^/?#]+)"
# The patterns for kinds of content match MIME types, and the descriptions that libmagic writes.
_PROGRAM = (
    r"(?i)(application|text)/(x-)?(dosexec|ms-?download|msdos-(program|batch)|(pie-)?executable|sharedlib"
    r"|elf|mach-(o-executable|binary)|msi|ms-installer|ms-shortcut|hta|sh|shellscript|bat|powershell|vbscript"
    r"|python|perl|java-archive|vnd\.microsoft\.portable-executable|vnd\.android\.package-archive)([^\w.+-]|$)"
    r"|^(PE32|MS-DOS executable|ELF |Mach-O|DOS batch|MS Windows shortcut)|MSI Installer|shell script"
)
_UNKNOWN = r"(?i)octet-stream|^data$"
_PLAIN_TEXT = r"(?i)text/plain|^(ASCII|Unicode|UTF-8|ISO-8859|Little-endian)\b.*text"
_PAGE = r"(?i)html|xml|json|javascript"
_SCRIPTS = "ps1|psm1|vbs|vbe|jse|wsf|hta|sct|bat|cmd|sh"
_BINARIES = "exe|dll|scr|cpl|ocx|msi|msix|lnk|elf|so|dylib|jar|apk"
# These programs have the first bytes of a web page, an Office document or an archive.
_LOOK_ALIKES = {"hta|wsf|sct": "html|xml", "msi": "msword|ole|Composite Document", "jar|apk|msix": "zip"}


def is_encrypted(port: pl.Expr, method: pl.Expr, application: pl.Expr = NO_TEXT) -> pl.Expr:
    """Return whether a firewall took a name from a TLS handshake, and not from a request."""
    is_tls = (port == _HTTPS_PORT) | application.str.contains("(?i)^(https|ssl|quic)$")
    return method.is_null() & is_tls.fill_null(False)


def request(
    host: pl.Expr,
    uri: pl.Expr,
    method: pl.Expr = NO_TEXT,
    *,
    status: pl.Expr = NO_NUMBER,
    sent: pl.Expr = NO_NUMBER,
    received: pl.Expr = NO_NUMBER,
    sent_type: pl.Expr = NO_TEXT,
    declared: pl.Expr = NO_TEXT,
    sniffed: pl.Expr = NO_TEXT,
) -> Columns:
    """Return the columns `name`, `proxied`, `posted` and `program`. `uri` is the target as it was sent.

    `sent` and `received` are the sizes of the two bodies. The reply's type is `declared` by the server, and
    `sniffed` by the sensor from its first bytes.
    """
    connects = (method == "CONNECT").fill_null(False)
    authority = pl.when(~uri.str.starts_with("/")).then(uri.str.extract(_AUTHORITY))
    is_ocsp = pl.any_horizontal(
        kind.str.contains("application/ocsp-", literal=True).fill_null(False)
        for kind in (sent_type, declared, sniffed)
    )
    has_reply = (status.fill_null(200) == 200) & (received.fill_null(1) > 0) & method.ne_missing("HEAD")
    return {
        "name": pl.coalesce(authority, pl.when(connects & ~uri.str.starts_with("/")).then(uri), host),
        "proxied": connects | authority.is_not_null(),
        "posted": method.is_in(SENDING_METHODS) & (sent.fill_null(1) > 0) & ~is_ocsp,
        "program": pl.when(has_reply & ~connects).then(_is_program(uri, declared, sniffed)).otherwise(False),
    }


def _is_program(uri: pl.Expr, declared: pl.Expr, sniffed: pl.Expr) -> pl.Expr:
    """Return whether a reply is a program, by its first bytes, or else by its declared type or extension."""

    def matches(cell: pl.Expr, pattern: str) -> pl.Expr:
        return cell.str.contains(pattern).fill_null(False)

    def ends_in(extensions: str) -> pl.Expr:
        # The host of an absolute URI is no part of its path, though it may end in .sh.
        return matches(uri, rf"(?i)^([a-z]+://[^/?#]*)?/([^/?#][^?#]*)?\.({extensions})([?#;]|$)")

    is_unknown = sniffed.is_null() | matches(sniffed, _UNKNOWN)
    # A path such as /search.dll may name the server's own program, which answers with a page.
    is_page = matches(declared, _PAGE)
    by_extension = pl.any_horizontal(
        ~is_page & is_unknown,
        ~is_page & matches(sniffed, _PLAIN_TEXT) & ends_in(_SCRIPTS),
        *(
            ends_in(extensions) & matches(pl.coalesce(sniffed, declared), f"(?i){kinds}")
            for extensions, kinds in _LOOK_ALIKES.items()
        ),
    )
    may_be_program = is_unknown | matches(sniffed, _PLAIN_TEXT)
    return (
        pl.when(matches(sniffed, _PROGRAM))
        .then(True)
        .when(pl.when(matches(declared, _PROGRAM)).then(may_be_program))
        .then(True)
        .when(ends_in(f"{_SCRIPTS}|{_BINARIES}"))
        .then(by_extension)
        .otherwise(False)
    )
