"""Certificates for a cluster with mutual TLS."""

import ssl


class Certificates:
    """A throw-away CA, and one certificate that serves as server, client and caller."""

    def __init__(self, directory):
        import trustme

        authority = trustme.CA()
        leaf = authority.issue_cert("server.global.nomad", "client.global.nomad", "localhost", "127.0.0.1")
        self.ca, self.cert, self.key = (directory / name for name in ("ca.pem", "cert.pem", "key.pem"))
        authority.cert_pem.write_to_path(self.ca)
        leaf.cert_chain_pems[0].write_to_path(self.cert)
        leaf.private_key_pem.write_to_path(self.key)
        self.context = ssl.create_default_context(cafile=self.ca)
        self.context.load_cert_chain(self.cert, self.key)
