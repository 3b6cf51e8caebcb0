"""An OpenAI-compatible endpoint on loopback."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

DROP_CONNECTION = object()


def serve_judge(respond):
    """Serve a fake judge model, whose prompts are JSON strings."""
    return serve_model(respond, json.loads)


@contextmanager
def serve_model(respond, parse_prompt=str):
    """Yield the base URL and the list of received `(prompt, headers)`.

    `respond(prompt, request)` returns the response text, a choice object, an HTTP status and an error, or a
    function that takes the request handler and writes the response.
    """
    received_requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_chat = self.path == "/v1/chat/completions"
            if not is_chat and self.path != "/v1/completions":
                return self.send_error(404)
            text = parse_prompt(request["messages"][-1]["content"] if is_chat else request["prompt"])
            received_requests.append((text, {name.lower(): value for name, value in self.headers.items()}))
            result = respond(text, request)
            if result is DROP_CONNECTION:
                return None
            if callable(result):
                return result(self)
            if isinstance(result, tuple):
                status, body = result[0], {"error": result[1]}
            else:
                text_choice = (
                    {"message": {"role": "assistant", "content": result}} if is_chat else {"text": result}
                )
                status, body = 200, {"choices": [result if isinstance(result, dict) else text_choice]}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After", "0")
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            return self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", received_requests
        finally:
            server.shutdown()
