"""Describes a TLS failure of an outgoing HTTP request, for the client and for webhooks."""

import ssl


def describe_tls_error(error: BaseException) -> str | None:
    """Return the TLS failure that caused `error`, or None. The text holds no URL path."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"TLS certificate verification failed: {cause.verify_message}; "
            "to trust a private CA, set SSL_CERT_FILE to its certificate"
        )
    return f"TLS failed: {cause}" if cause else None
