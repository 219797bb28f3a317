"""Every test model inside Triton. It plays back script.json, and notes what it is asked."""

import json
import threading
import time
from pathlib import Path

import numpy as np
import triton_python_backend_utils as triton

DEADLINE_S = 120


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        self.is_decoupled = config["model_transaction_policy"]["decoupled"]
        self.batch_shape = [1] if config["max_batch_size"] else []
        self.outputs = {entry["name"]: entry for entry in config["output"]}
        self.folder = Path(arguments["model_repository"]).parents[1]

    def execute(self, requests):
        (request,) = requests
        script = json.loads((self.folder / "script.json").read_text())
        inputs = {
            tensor.name(): [
                value.decode() if isinstance(value, bytes) else value
                for value in tensor.as_numpy().flatten().tolist()
            ]
            for tensor in request.inputs()
        }
        self.note({"inputs": inputs, "parameters": json.loads(request.parameters() or "{}")})
        if not self.is_decoupled:
            return [self.response(*script["replies"])]
        threading.Thread(target=self.play, args=(script, request.get_response_sender())).start()
        return None

    def play(self, script, sender):
        for reply in script["replies"]:
            sender.send(self.response(reply))
        last = None
        if script["then"] == "fail":
            last = triton.InferenceResponse(error=triton.TritonError("out of memory"))
        elif script["then"] == "hang":
            deadline_s = time.monotonic() + DEADLINE_S
            while not sender.is_cancelled() and time.monotonic() < deadline_s:
                time.sleep(0.01)
            self.note({"is_cancelled": sender.is_cancelled()})
        sender.send(last, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def response(self, reply):
        tensors = []
        for name, value in reply.items():
            dtype = triton.triton_string_to_numpy(self.outputs[name]["data_type"])
            shape = self.batch_shape + [1] * (len(self.outputs[name]["dims"]) - 1) + [-1]
            tensors.append(triton.Tensor(name, np.array(value, dtype).reshape(shape)))
        return triton.InferenceResponse(tensors)

    def note(self, entry):
        with (self.folder / "notes.jsonl").open("a") as notes:
            notes.write(json.dumps(entry) + "\n")
