"""`serve()`."""

import secrets
import socket
import threading
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Self

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_ext.devices import DeviceMode, input_device
from hf_ext.extras import import_extra
from hf_ext.server.reading import BodyReader

if TYPE_CHECKING:
    from hf_ext.server.app import App

_GRACE = 1  # seconds that open requests get when the server closes


class Server:
    """It listens from the start. `url` is a client's `base_url`, and `app` is the ASGI application."""

    def __init__(self, app: "App", api_key: str, host: str, port: int) -> None:
        uvicorn = import_extra("uvicorn", "serve", "serve()")
        try:
            self._socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError) as error:
            raise OSError(f"Cannot listen on {host}, port {port}: {error}. Port 0 takes any free one.") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        self.app, self.api_key, self.url = app, api_key, f"http://{shown}:{self._socket.getsockname()[1]}/v1"
        settings = {"lifespan": "off", "access_log": False, "log_config": None, "timeout_graceful_shutdown": _GRACE}
        self._server = uvicorn.Server(uvicorn.Config(app, interface="asgi3", ws="none", **settings))
        self._thread = threading.Thread(
            target=self._server.run, args=([self._socket],), name="hf_ext.server", daemon=True
        )
        self._thread.start()

    def wait(self) -> None:
        """Block until it is closed."""
        while self._thread.is_alive():
            self._thread.join(0.5)  # on Windows, only a wait that ends lets Ctrl-C through

    def close(self) -> None:
        """Stop listening, end what is under way, and free the cache."""
        self._server.should_exit = True
        self.wait()
        self._socket.close()
        self.app.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server(url={self.url!r})"


def serve(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    api_key: str | None = None,
    **options: Any,
) -> Server:
    """Let OpenAI's clients use a loaded model, from a thread. It needs the `serve` extra.

    Args:
        tokenizer: The model's tokenizer, or its processor if clients send images.
        host: The address to listen on. By default only this machine can connect.
        port: By default any free one.
        api_key: What clients must send. By default a random one, which is the result's `api_key`.
        **options: `generate()`'s. They hold for every request: a client cannot take off the `watermark`, or pass
            `max_new_tokens`. `batch_size` is the most requests that run at once.

    Example:
        >>> from openai import OpenAI
        >>> from hf_ext import serve
        >>> with serve(model, tokenizer, max_new_tokens=4) as server:
        ...     client = OpenAI(base_url=server.url, api_key=server.api_key)
        ...     client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}]).object
        'chat.completion'
    """
    if api_key is not None and not (isinstance(api_key, str) and api_key.isascii() and api_key.split() == [api_key]):
        raise ValueError("api_key must be ASCII text with no spaces, and not empty. Leave it out for a random one.")
    import_extra("starlette", "serve", "serve()")
    from hf_ext.server.app import App

    reader, key = BodyReader(model, tokenizer, options), api_key or f"sk-{secrets.token_urlsafe(32)}"
    name = PurePath(model.name_or_path or model.config.model_type)
    shown = name.name if name.is_absolute() else name.as_posix()  # clients need not learn of this machine's folders
    return Server(App(reader, shown, key, DeviceMode.current(input_device(model))), key, host, port)
