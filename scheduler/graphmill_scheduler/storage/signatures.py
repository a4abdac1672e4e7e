"""Binds a presigned PUT to one size, which obstore cannot do.

The URL is signed again, by AWS's Signature Version 4, with `Content-Length` among the headers that
the signature covers. The bucket then refuses any other length.
"""

import hashlib
import hmac
from urllib.parse import parse_qsl, quote, urlencode, urlsplit


def with_length(url: str, size: int, secret: str) -> str:
    parts = urlsplit(url)
    fields = dict(parse_qsl(parts.query)) | {"X-Amz-SignedHeaders": "content-length;host"}
    del fields["X-Amz-Signature"]
    query = urlencode(sorted(fields.items()), quote_via=quote)
    headers = f"content-length:{size}\nhost:{parts.netloc}\n"
    request = ["PUT", parts.path, query, headers, fields["X-Amz-SignedHeaders"], "UNSIGNED-PAYLOAD"]
    scope = fields["X-Amz-Credential"].split("/")[-4:]
    hashed = hashlib.sha256("\n".join(request).encode()).hexdigest()
    statement = [fields["X-Amz-Algorithm"], fields["X-Amz-Date"], "/".join(scope), hashed]
    key = f"AWS4{secret}".encode()
    for text in (*scope, "\n".join(statement)):
        key = hmac.digest(key, text.encode(), "sha256")
    return parts._replace(query=f"{query}&X-Amz-Signature={key.hex()}").geturl()
