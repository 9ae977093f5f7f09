"""TLS to Nomad. Imported only for an https:// address, since OpenSSL takes 4 MB."""

import ssl
from pathlib import Path

from allocscope.errors import UserError
from allocscope.nomad.settings import Settings

Closed = ssl.SSLEOFError


def context(settings: Settings) -> ssl.SSLContext:
    """Reads the files anew, so that a rotated certificate is used from the next connection on."""
    if bool(settings.client_cert) != bool(settings.client_key):
        raise UserError("only one of NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY is set", "set both")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # Go trusts any certificate in the pool, an intermediate one too.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if settings.skip_verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    setting = f"NOMAD_CACERT {settings.ca_cert}" if settings.ca_cert else f"NOMAD_CAPATH {settings.ca_path}"
    try:
        if settings.ca_cert:
            context.load_verify_locations(settings.ca_cert)
        elif settings.ca_path:
            # OpenSSL would want hashed file names here; Nomad reads every file.
            for path in Path(settings.ca_path).iterdir():
                if path.is_file():
                    context.load_verify_locations(path)
        elif not settings.skip_verify:
            context.load_default_certs()
        if settings.client_cert:
            setting = f"NOMAD_CLIENT_CERT {settings.client_cert} with NOMAD_CLIENT_KEY {settings.client_key}"
            # Without a password OpenSSL would ask the terminal for that of an encrypted key.
            context.load_cert_chain(settings.client_cert, settings.client_key, password="")
    except ssl.SSLError:
        raise UserError(f"cannot load {setting}", "give matching, unencrypted PEM files") from None
    except OSError as error:
        raise UserError(f"cannot read {setting}: {error.strerror}") from None
    return context


def explain(error: BaseException, nomad: str) -> tuple[str, str] | None:
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = error.verify_message.rstrip(".")
        return f"cannot verify {nomad}: {reason}", "check NOMAD_CACERT and NOMAD_TLS_SERVER_NAME"
    if isinstance(error, ssl.SSLError):
        reason = (getattr(error, "reason", None) or "closed").lower().replace("_", " ")
        remedy = "check the scheme of NOMAD_ADDR, NOMAD_CLIENT_CERT and NOMAD_CLIENT_KEY"
        return f"TLS with {nomad} failed: {reason}", remedy
    return None
