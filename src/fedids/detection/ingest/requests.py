"""Classifying a web request by its text and status. No single request makes a finding."""

import polars as pl

from fedids.flows.system_logs.actions import by_value

# These are a request's traits. It asked for a page that is not there, asked for one that only an intruder
# would want, or posted to a login page.
MISSING, SENSITIVE, POSTS_A_LOGIN = 1, 2, 4
# The server processed the request, and answered with a page or with an error of its own.
PROCESSED = 8
# These patterns match where injected SQL breaks out of a value: at the value's first quote, or after its
# number. In a query that an application takes whole, the first quote opens a text instead.
_AFTER_TEXT = r"""(^|&[^=&'"]*=)([^']*'|[^"]*")[\s)]*"""
_AFTER_NUMBER = r"""([?&][^=&]*=|/)([^\s'"=&]*[\d)]|null)?[\s)]*"""
INJECTIONS = {
    "SQL": (
        rf"({_AFTER_TEXT}|{_AFTER_NUMBER})((or|and|limit)\b[^&]*)?union[\s(]+(all\s+|distinct\s+)?select\b",
        rf"""{_AFTER_TEXT}(or|and)\b[\s(]*['"]?\w*['"]?\s*=\s*['"(\d]""",
        rf"{_AFTER_NUMBER}(or|and)[\s(]+\d+\s*=\s*[(\d]",
        rf"{_AFTER_TEXT}((--|#)[\s-]*(&|$)|order\s+by\s+\d|;\s*(select|insert|update)\s)",
        r"""[^\w.="](pg_sleep|sleep|benchmark)\s*\(\s*\d|waitfor\s+delay\s*'""",
        r"\b(extractvalue|updatexml|load_file)\s*\(|xp_cmdshell|;\s*drop\s+table\b",
    ),
    "script": (
        r"</?script\b",
        r"=\s*javascript:[\w.]+\(",
        r"""[<"'][^>]*[\s/]on(error|load|mouseover|focus)\s*=""",
    ),
    "path": (
        r"(\.\.;?[/\\]+){2}",
        r"""(^|[^"])(/etc/(passwd|shadow)|/proc/self/)|[/\\](win|boot)\.ini""",
        r"\b(php|expect|phar)://",
    ),
    "command": (
        r"([;`\n]|&&|\|\||\$\()\s*(id|ls|uname|whoami)( +[-/]|\s*([;`)&|#]|$))",
        # A command's name may be a field's too, so an option, a number or a path must follow it.
        r"([;|`\n]|&&|\$\()\s*(echo +\w|(wget|curl|cat|nc|bash|sh|ping|chmod|cmd|powershell|echo|sleep)"
        r"""[ \t]+(-\w|['"`\d]|[\w:+-]*[./$]\S))""",
        r"[;|`\s(]/bin/(ba)?sh\b|/bin/(ba)?sh\s+-|<\?php|\(\)\s*\{\s*:?\s*;\s*\}",
        r"""\b(passthru|shell_exec)\(|\bsystem\(\s*(['"$]|(id|ls|whoami)\))""",
    ),
    "template": (
        r"\$\{(jndi|[^}]*\$\{|lower:|::-)",
        r"[{$#%]\{\s*\d+\s*\*\s*'?\d",
        r"%\{\(?#|class\.module\.classloader",
    ),
}
"""The patterns of each kind of injection.

Each kind has the next bit of `traits`, from `FIRST_INJECTION` on.
"""
FIRST_INJECTION = 16
INJECTED = FIRST_INJECTION * ((1 << len(INJECTIONS)) - 1)

# These only look like injections: a link that does nothing, a relative redirect, and a list of columns.
_HARMLESS = (
    r"javascript:void\(0\)|[?&](next|continue|goto|(redirect|return)[a-z_]*)=(\.\./)+\.\."
    r"|[?&](fields|columns|sort)=[a-z_.,;]+(&|$)"
)
_SENSITIVE = (
    r"(?i)/\.[a-z]{2}|\.(bak|old|orig|save|swp|sql|sqlite|env|ini|conf|cfg|ya?ml|pem|key|log|cgi|war|tgz)$|~$"
    r"|/(wp-(admin|login|config)|xmlrpc|(php)?my-?admin|pma|adminer|admin(istrator)?|cgi-bin|actuator|manager"
    r"|console|phpinfo|phpunit|server-(status|info)|config|backups?|dump|setup|install|debug|shell|cmd|web-inf"
    r"|id_rsa|credentials|secrets?|solr|jenkins|hnap1|boaform)\b"
)
# Browsers ask for these files by themselves.
_ASSET = r"(?i)\.(png|jpe?g|gif|webp|avif|svg|ico|css|js|map|woff2?|ttf|eot|mp[34])$|^/\.well-known/"
# Crawlers follow old links, and package managers ask each mirror in turn. Any client can claim to be one, so
# that excuses only pages that are not sensitive.
_EXPECTS_MISSES = (
    r"(?i)bot\b|crawl|spider|slurp|link.?check|maven|gradle|^(npm|pip|uv|docker|containerd|debian apt)"
)
_LOGIN_PAGE = r"(?i)/(wp-login|xmlrpc|log[-_]?[io]n|sign[-_]?in|j_security_check|authenticate)(\.\w+)?/?$"
# A form may answer a wrong password with status 200, but an API does not.
_API = r"(?i)/(api|rest|oauth2?|v[0-9]+)/"
_PRINTABLE = {f"%{code:02x}": chr(code).lower() for code in (9, 10, 13, *range(32, 127))} | {"+": " "}


def judged(requests: pl.DataFrame) -> pl.DataFrame:
    """Add each request's `page` and `traits`, and its `outcome` if it was a login."""
    url, page, status = pl.col("url"), pl.col("page"), pl.col("status")
    of_urls = by_value(requests["url"].fill_null(""), _of_urls).struct.unnest()
    of_agents = by_value(requests["agent"].fill_null(""), _of_agents).struct.unnest()
    requests = requests.hstack(of_urls).hstack(of_agents)
    is_unprompted = pl.col("referrer").is_null()
    posts = (pl.col("method") == "POST") & pl.col("is_login")
    # Some login pages answer a wrong password with status 400 or 403.
    is_missing = status.is_in([404, 405]) | (status.is_in([400, 403]) & ~posts.fill_null(False))
    is_refused = is_missing & ~pl.col("is_asset")
    traits = {
        MISSING: is_refused & is_unprompted & ~pl.col("expects_misses"),
        SENSITIVE: is_refused & pl.col("is_sensitive") & (is_unprompted | (status == 404)),
        POSTS_A_LOGIN: posts & ~(pl.col("is_api") & (status < 300)),
        PROCESSED: (status < 300) | (status >= 500),
    }
    bits = pl.sum_horizontal(test.fill_null(False).cast(pl.UInt16) * bit for bit, test in traits.items())
    # WordPress shows its form again after a wrong password. Its other actions have a query.
    is_wordpress = page.str.ends_with("/wp-login.php")
    is_a_try = (posts & ~url.str.contains("action=", literal=True)) | pl.col("user").is_not_null()
    outcome = (
        pl.when((status == 401) | (is_wordpress & posts & (status == 200)))
        .then(pl.lit("failed"))
        .when(status.is_in([200, 204, 302, 303]))
        .then(pl.lit("accepted"))
    )
    return requests.with_columns(
        traits=bits.cast(pl.UInt16) | pl.col("in_url") | pl.col("in_agent"),
        outcome=pl.when(is_a_try).then(outcome),
    )


def _of_urls(urls: pl.Series) -> pl.Series:
    path = pl.first().str.splitn("?", 2).struct[0]
    facts = pl.struct(
        # A client that asks for one numbered thing after another asks for one page.
        page=path.str.replace_all(r"/([0-9]+|[0-9a-f-]{32,})(/|$)", "/0$2"),
        is_asset=path.str.contains(_ASSET),
        is_sensitive=path.str.contains(_SENSITIVE),
        is_login=path.str.contains(_LOGIN_PAGE),
        is_api=path.str.contains(_API),
        in_url=_injections_in(urls),
    )
    return urls.to_frame().select(facts).to_series()


def _of_agents(agents: pl.Series) -> pl.Series:
    facts = pl.struct(
        expects_misses=pl.first().str.contains(_EXPECTS_MISSES), in_agent=_injections_in(agents)
    )
    return agents.to_frame().select(facts).to_series()


def _injections_in(texts: pl.Series) -> pl.Series:
    for _ in range(2):  # a filter that decodes once is evaded by encoding twice
        texts = texts.str.to_lowercase().str.replace_many(_PRINTABLE)
    text = pl.lit(texts.str.replace_all(r"/\*.*?\*/", " ").str.replace_all(_HARMLESS, "&"))
    # A word's edge is told by ASCII alone, which keeps the search fast on any text.
    found = (
        text.str.contains("|".join(patterns).replace(r"\b", r"(?-u:\b)")).cast(pl.UInt16)
        * (FIRST_INJECTION << place)
        for place, patterns in enumerate(INJECTIONS.values())
    )
    return pl.select(pl.sum_horizontal(found).cast(pl.UInt16)).to_series()
