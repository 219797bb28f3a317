"""Opens the adapters that calls name."""

import os
import threading
from typing import TYPE_CHECKING, Any

from tokenmill.core.adapters import Adapter
from tokenmill.core.errors import InvalidRequestError, LoadError
from tokenmill.llm.inputs import LoRARequest, check_one_each

if TYPE_CHECKING:
    from tokenmill.pipeline.pipeline import Pipeline


class RequestedAdapters:
    def __init__(self, model: "Pipeline") -> None:
        self._model = model
        self._opened: dict[int, tuple[str, Adapter]] = {}  # by id, with its path
        self._lock = threading.Lock()

    def for_prompts(self, requests: Any, num_prompts: int) -> list[Adapter | None]:
        """`requests` is one for all the prompts, or a list with one or None for each."""
        listed = requests if isinstance(requests, list | tuple) else [requests] * num_prompts
        if not all(isinstance(own, LoRARequest | None) for own in listed):
            raise InvalidRequestError(
                "lora_request must be a LoRARequest, or a list of them.", "lora_request"
            )
        check_one_each(range(num_prompts), listed, "lora_request")
        try:
            opened = {own: self._open(own) for own in dict.fromkeys(listed) if own}
        except LoadError as error:
            raise InvalidRequestError(str(error), "lora_request") from None
        return [opened.get(own) for own in listed]

    def _open(self, request: LoRARequest) -> Adapter:
        source, path = self._model.adapter_source, os.fspath(request.lora_path)
        if source is None:
            raise LoadError("A lora_request needs a model that is loaded with enable_lora=True.")
        if not path:
            if request.lora_name not in self._model.named_adapters:
                raise LoadError(f"{request.lora_name!r} is not in lora_modules. Give a lora_path.")
            return self._model.named_adapters[request.lora_name]
        with self._lock:
            old_path, old = self._opened.get(request.lora_int_id, ("", None))
            if old and old_path == path and not request.load_inplace:
                return old
            adapter = source.open(request.lora_name, path)
            self._opened[request.lora_int_id] = path, adapter
            if old:
                source.release(old)
            return adapter
