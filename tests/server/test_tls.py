import re
import ssl

import httpx2
import pytest
import tritonclient.grpc
import trustme

from tests.support.servers import serve
from tokenmill import LoadError
from tokenmill.core.server_config import ListenerConfig
from tokenmill.server.listener import check_certificate


@pytest.fixture
def files(tmp_path):
    authority = trustme.CA()
    ours, other = authority.issue_cert("127.0.0.1"), authority.issue_cert("127.0.0.1")
    blobs = {
        "authority": authority.cert_pem,
        "certificate": ours.cert_chain_pems[0],
        "key": ours.private_key_pem,
        "both": ours.private_key_and_cert_chain_pem,
        "other key": other.private_key_pem,
    }
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    return {name: str(tmp_path / name) for name in [*blobs, "missing"]}


@pytest.mark.parametrize("names", [["certificate", "key"], ["both"]])
def test_both_ports_speak_only_tls(tiny, files, names):
    flags = map("{}={}".format, ["--ssl-certfile", "--ssl-keyfile"], map(files.get, names))
    with serve(tiny("llama"), "--grpc-port", 0, *flags) as server:
        assert server.url.startswith("https://")
        trust = ssl.create_default_context(cafile=files["authority"])
        body = {"prompt": [5], "max_tokens": 2, "stream": True}
        reply = httpx2.post(f"{server.url}/v1/completions", json=body, verify=trust)
        assert reply.text.endswith("data: [DONE]\n\n")
        with pytest.raises(httpx2.TransportError):
            httpx2.get(server.url.replace("https", "http") + "/health", verify=trust)

        address = re.search(r"gRPC: (\S+)\. ", server.greeting)[1]
        client = tritonclient.grpc.InferenceServerClient
        with client(address, ssl=True, root_certificates=files["authority"]) as secure:
            assert secure.is_server_ready()
        with client(address) as plain, pytest.raises(tritonclient.utils.InferenceServerException):
            plain.is_server_ready()


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        ("missing", "key", "No such file"),
        ("certificate", "other key", "key values mismatch"),
        ("certificate", None, "--ssl-keyfile its unencrypted private key"),
        ("key", "certificate", "--ssl-certfile takes a PEM certificate"),
        (None, "key", "--ssl-keyfile needs --ssl-certfile"),
    ],
)
def test_files_that_cannot_work_are_refused_at_start(files, certificate, key, message):
    with pytest.raises(LoadError, match=message):
        paths = {"ssl_certfile": files.get(certificate), "ssl_keyfile": files.get(key)}
        check_certificate(ListenerConfig(**paths))
