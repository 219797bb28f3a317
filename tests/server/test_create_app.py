"""The app on its own, and mounted in a user's service."""

import gc

import fastapi
import pytest
from fastapi.testclient import TestClient

from tokenmill import LoadError, create_app

REQUEST = {"prompt": [5, 6], "max_tokens": 2, "ignore_eos": True}


def test_a_mounted_app_answers_as_a_server_does_until_it_is_closed(tiny):
    app = create_app(tiny("llama"), served_model_name="mine", threads=1, generate_dialect=None)
    service = fastapi.FastAPI()
    service.mount("/llm", app)

    @service.middleware("http")
    async def stamp(request, call_next):
        response = await call_next(request)
        response.headers["x-service"] = "yes"
        return response

    with TestClient(service) as client:
        whole = client.post("/llm/v1/completions", json=REQUEST)
        assert (whole.json()["model"], whole.headers["x-service"]) == ("mine", "yes")
        streamed = client.post("/llm/v1/completions", json=REQUEST | {"stream": True})
        assert streamed.text.endswith("data: [DONE]\n\n")
        assert client.post("/llm/v1/completions", json={}).json()["error"]["param"] == "prompt"
        assert client.get("/llm/v1/messages/none").json()["error"]["type"] == "not_found_error"
        assert client.get("/none").json() == {"detail": "Not Found"}
        assert client.get("/llm/openapi.json").json()["servers"] == [{"url": "/llm"}]
        app.close()
        assert client.post("/llm/v1/completions", json=REQUEST).status_code == 503


def test_the_model_stops_with_the_server_or_when_the_app_is_dropped(tiny):
    app = create_app(tiny("llama"), threads=1)
    with TestClient(app) as client:
        assert client.get("/health").status_code == 200
    assert client.get("/health").status_code == 503

    app = create_app(tiny("llama"), threads=1)
    (model,) = app.models.loaded()
    del app
    gc.collect()
    assert not model.source.is_healthy


def test_a_fault_of_ours_is_reported_without_its_details(tiny):
    app = create_app(tiny("llama"), threads=1)
    app.models.loaded()[0].prepare = lambda request: {}["a secret"]
    with TestClient(app, raise_server_exceptions=False) as client:
        response = client.post("/generate", json={"inputs": "Hi"})
    assert response.json()["error_type"] == "generation" and "secret" not in response.text


def test_settings_are_checked_before_anything_is_loaded():
    with pytest.raises(LoadError, match="--generate-dialect must be one of"):
        create_app("./none", generate_dialect="other")
    with pytest.raises(LoadError, match="Did you mean 'max_model_len'"):
        create_app("./none", max_model_length=5)
