"""A real Prometheus scrapes the web server through every protection at once."""

import bcrypt

from allocscope.exporter.server import Server
from tests.lab.prometheus import Prometheus, scrape_config
from tests.lab.support import eventually
from tests.lab.tls import Certificates


def test_prometheus_gets_in_only_with_its_certificate_and_password(lab):
    tls, config = Certificates(lab.make_directory("tls")), lab.directory / "web.yml"
    # As htpasswd spells a hash.
    hashed = bcrypt.hashpw(b"right", bcrypt.gensalt(4)).decode().replace("$2b$", "$2y$")
    config.write_text(
        f"tls_server_config:\n  cert_file: {tls.cert}\n  key_file: {tls.key}\n  client_ca_file: {tls.ca}\n"
        f"  client_auth_type: RequireAndVerifyClientCert\nbasic_auth_users:\n  prometheus: {hashed}\n"
    )
    page = [b'sample{number="%d"} 1\n' % number for number in range(5000)]
    with lab.network():
        server = Server("127.0.0.1:14646", config, lambda _: page, bool)
    lab.on_close(server.close)
    server.start()

    def job(name, password, **files):
        login = {"username": "prometheus", "password": password}
        files = {key: str(path) for key, path in {"ca_file": tls.ca, **files}.items()}
        return scrape_config("127.0.0.1:14646", job=name, scheme="https", basic_auth=login, tls_config=files)

    identity = {"cert_file": tls.cert, "key_file": tls.key}
    jobs = [
        job("both", "right", **identity),
        job("certificate", "wrong", **identity),
        job("password", "right"),
    ]
    prometheus = Prometheus(lab, jobs)

    def only_the_right_one_scrapes():
        scraped = {labels["job"]: count for labels, count in prometheus.query("scrape_samples_scraped")}
        assert scraped == {"both": 5000, "certificate": 0, "password": 0}

    eventually(only_the_right_one_scrapes, timeout=30)
