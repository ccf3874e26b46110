"""Serve the review page on the loopback interface."""

import os
import re
import secrets
import socket
import threading
import webbrowser
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp

from bnc._utils.logging import logger
from bnc.backbones import BackboneSource, RuntimeConfig
from bnc.errors import BncError, check_fraction
from bnc.estimation.accuracy import Estimate
from bnc.estimation.wording import format_count
from bnc.inputs import Data
from bnc.inputs.images import UnreadableImageError, open_image
from bnc.inputs.names import clean_class_name
from bnc.outputs.overwrite import check_output
from bnc.web.label_store import LabelChange, StaleLabelError, check_labels_file
from bnc.web.rendering import encode_image, load_assets, render_template
from bnc.web.sections import Projection, build_sections, project_features
from bnc.web.session import ReviewModel, ReviewSession

_HOST = "127.0.0.1"
# Any port is accepted, because a tunnel may change it. The name check defeats DNS rebinding.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost)(:\d+)?")
_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_POLICY_DIRECTIVES = "img-src 'self' data:", "connect-src 'self'", "frame-ancestors 'none'"
_IMAGE_SIDE, _THUMBNAIL_SIDE = 1400, 320
_RECENT_LABEL_COUNT = 24
_MAX_NAME_LENGTH = 200
_MAX_GRID_SIZE = 60


def run_review(
    model_file: Path,
    data: list[Path] | Data,
    output: Path,
    runtime: RuntimeConfig,
    *,
    labels_file: Path | None = None,
    backbone: BackboneSource | None = None,
    port: int = 0,
    open_browser: bool = True,
) -> Estimate:
    """Print the page's URL on standard output, and serve it until Ctrl-C.

    Args:
        model_file: The model that every adaptation starts from.
        data: A list of paths, or a `Data` that holds one.
        output: The model file to rewrite after each adaptation.
        runtime: The precision and device for embedding.
        labels_file: The file to add labels to. By default it is next to `output`.
        backbone: The backbone's new location, if it has moved.
        port: The TCP port, or 0 for any free one.
        open_browser: Whether to open the page in the default browser.

    Returns:
        The estimated accuracy of the saved model, which includes every label.

    Raises:
        BncError: If a file or `port` is unusable, or the last adaptation failed.
    """
    check_output(output, "model")
    labels_file = labels_file or output.with_suffix(".labels.csv")
    sample_file = output.with_suffix(".sample.csv")
    if output.resolve() in (model_file.resolve(), labels_file.resolve()):
        # Undoing a label depends on adapting from the unmodified `model_file`.
        raise BncError(f"the output {output} is also an input; pass another path as -o")
    if labels_file.resolve() == sample_file.resolve():
        raise BncError(f"{sample_file} is the random sample of {output}; pass another path as -o")
    check_labels_file(labels_file)
    check_labels_file(sample_file)

    with _open_listener(port) as listener:
        model = ReviewModel(model_file, data, output, runtime, backbone)
        session, token = ReviewSession(model, labels_file, sample_file), secrets.token_urlsafe(24)
        routes = _ReviewRoutes(session, labels_file, sample_file, output)
        server = _create_server(routes.create_app(token))
        url = f"http://{_HOST}:{listener.getsockname()[1]}/{token}/"
        count = len(session.initial_content.model.history)
        logger.info("Labels go to %s (%d so far), and the model to %s", labels_file, count, output)
        # uvicorn re-raises SIGINT or SIGTERM after shutdown. The command maps both to this error.
        with suppress(KeyboardInterrupt):
            logger.info("Label at this address, and press Ctrl-C here to finish:")
            print(url, flush=True)
            if open_browser:  # With some browsers, the call blocks until they exit.
                threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
            server.run([listener])

    state = session.close()
    if state.error:
        raise BncError(state.error)
    labels = format_count(len(state.content.model.history), "label")
    logger.info("Wrote %s, adapted with %s", output, labels)
    if state.check:
        logger.info("The random sample, for `bnc check --labels`, is in %s", sample_file)
    return (state.check or state.content).estimate


def _open_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise BncError(f"cannot listen on port {port}: {cause}; omit --port") from error
    # Nagle's algorithm would delay each response body by about 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _create_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
    )
    return uvicorn.Server(config)


class _ReviewRoutes:
    """The API that review.js calls. Requests identify images by row, and never by path.

    Args:
        session: The running review.
        labels_file: The labels file, which the page names.
        sample_file: The labels file of the random sample, which the page names.
        output: The model file, which the page names.
    """

    def __init__(
        self, session: ReviewSession, labels_file: Path, sample_file: Path, output: Path
    ) -> None:
        self._session, self._initial = session, session.initial_content
        self._files = {"labels_file": labels_file, "sample_file": sample_file, "output": output}

    def create_app(self, token: str) -> ASGIApp:
        routes = [
            Route("/", self._get_page),
            Route("/state", self._get_state),
            Route("/labels", self._post_labels, methods=["POST"]),
            Route("/requirement", self._post_requirement, methods=["POST"]),
            Route("/grid", self._get_grid),
            Route("/sections", self._get_sections),
            Route("/predictions/{row:int}", self._get_prediction),
            Route("/images/{row:int}", partial(self._get_image, _IMAGE_SIDE)),
            Route("/thumbnails/{row:int}", partial(self._get_image, _THUMBNAIL_SIDE)),
        ]
        app = Starlette(routes=[Mount(f"/{token}", routes=routes)])
        return BaseHTTPMiddleware(app, partial(_enforce_same_origin, token))

    def _get_page(self, _: Request) -> Response:
        content = self._session.get_state().content
        variables = {"assets": load_assets("review"), **self._files}
        return HTMLResponse(render_template("review.html", content, variables))

    def _get_state(self, _: Request) -> Response:
        state = self._session.get_state()
        content, recent_rows = state.content, [*state.labels][::-1][:_RECENT_LABEL_COUNT]
        variables = {"initial_estimate": self._initial.estimate, "state": state}
        summarized = content
        if state.check:  # The random sample's measurement replaces the estimate.
            summarized = replace(content, check=state.check, estimate=state.check.estimate)
        error = state.error and state.error[0].upper() + state.error[1:]
        return JSONResponse(
            {
                "sequenceNumber": state.sequence_number,
                "modelVersion": state.model_version,
                "isAdapting": state.is_adapting,
                "error": error or state.notice,
                "progress": render_template("progress.html", summarized, variables),
                "summary": render_template("summary.html", summarized, variables),
                "minAccuracy": state.min_accuracy,
                "classes": state.classes,
                "hasImages": self._initial.images is not None,
                "learntCount": len(content.model.history),
                "labels": list(state.labels.items()),
                "sampleLabels": list(state.sample_labels.items()),
                "recent": [(row, content.format_path(row)) for row in recent_rows],
                "queue": [content.describe_prediction(row) for row in state.queue],
                "sampleQueue": [content.describe_prediction(row) for row in state.sample_queue],
                "rejectedRows": state.rejected_rows,
            }
        )

    async def _post_labels(self, request: Request) -> Response:
        try:
            body = await request.json()
            changes = {change["row"]: self._parse_change(change) for change in body["changes"]}
            skipped, rejected = (
                {self._validate_row(row): flag is True for row, flag in body.get(key, ())}
                for key in ("skipped", "rejected")
            )
        except (ValueError, TypeError, KeyError) as error:
            raise HTTPException(
                400, "The body must be JSON with changes, each of a row, a label and replaces."
            ) from error
        apply_changes = partial(self._session.apply_changes, is_sample=body.get("isSample") is True)
        try:
            await run_in_threadpool(apply_changes, list(changes.values()))
        except (BncError, OSError) as error:
            status = 409 if isinstance(error, StaleLabelError) else 500
            raise HTTPException(status, f"Not saved: {error}.") from error
        self._session.defer_rows(skipped, rejected)
        return self._get_state(request)

    async def _post_requirement(self, request: Request) -> Response:
        try:
            min_accuracy = (await request.json())["minAccuracy"]
            check_fraction("minAccuracy", min_accuracy)
        except (BncError, ValueError, TypeError, KeyError) as error:
            raise HTTPException(400, "The accuracy must be from 0% to 100%.") from error
        self._session.set_min_accuracy(min_accuracy)
        return self._get_state(request)

    def _get_grid(self, request: Request) -> Response:
        query = request.query_params
        try:
            size = min(int(query["size"]), _MAX_GRID_SIZE)
            shown_rows = [self._validate_row(int(row)) for row in query.getlist("shown")]
        except (ValueError, KeyError) as error:
            raise HTTPException(400, "size and shown must be integers.") from error
        name, rows = self._session.select_grid(size, query.get("name"), shown_rows)
        paths = [(row, self._initial.format_path(row)) for row in rows]
        return JSONResponse({"name": name, "images": paths})

    def _get_sections(self, _: Request) -> Response:
        content = self._session.get_state().content
        sections = build_sections(content)
        variables = {
            "sections": sections,
            "projection": self._projection,
            "get_image_url": lambda row: self._initial.images and f"thumbnails/{row}",
        }
        return HTMLResponse(render_template("sections.html", content, variables))

    def _get_prediction(self, request: Request) -> Response:
        row = self._validate_row(request.path_params["row"])
        return JSONResponse(self._session.get_state().content.describe_prediction(row))

    def _get_image(self, max_side: int, request: Request) -> Response:
        row = self._validate_row(request.path_params["row"])
        if self._initial.images is None:
            raise HTTPException(404, "This data has no images.")
        try:
            # Decoding at a reduced size is faster. A photograph's aspect ratio is about 3:2.
            image = open_image(self._initial.images[row], min_side=2 * max_side // 3)
        except UnreadableImageError as error:
            raise HTTPException(404, f"This image can no longer be read: {error}") from error
        # The token makes each run's URLs unique, so a cached image is never another row's.
        headers = {"Cache-Control": "private, max-age=3600"}
        jpeg = encode_image(image, max_side, "JPEG", quality=90)
        return Response(jpeg, headers=headers, media_type="image/jpeg")

    @cached_property
    def _projection(self) -> Projection:
        return project_features(self._initial.target)

    def _parse_change(self, change: dict[str, object]) -> LabelChange:
        path, replaces = (
            self._initial.target.paths[self._validate_row(change["row"])],
            change["replaces"],
        )
        label = self._validate_label(change["label"])
        return LabelChange(path, label, None if replaces is None else str(replaces))

    def _validate_row(self, row: object) -> int:
        if type(row) is not int or not 0 <= row < len(self._initial.target.paths):
            raise HTTPException(404, "There is no such row.")
        return row

    def _validate_label(self, label: object) -> str | None:
        if label is None:
            return None
        if isinstance(label, str):
            if label in self._session.get_state().content.output_names.tolist():
                return label
            name = clean_class_name(label)
            if 0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable():
                return name
        raise HTTPException(400, f"A class needs a name of 1 to {_MAX_NAME_LENGTH} characters.")


async def _enforce_same_origin(
    token: str, request: Request, call_next: RequestResponseEndpoint
) -> Response:
    """Reject other sites and other users of this computer, and add the security headers."""
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    request_token = request.scope["path"].removeprefix("/").partition("/")[0]
    is_authorized = (
        _LOOPBACK_HOST.fullmatch(host) is not None
        # Browsers omit Origin from same-origin GET requests.
        and (origin == f"http://{host}" or (origin is None and request.method == "GET"))
        and secrets.compare_digest(request_token.encode(), token.encode())
    )
    forbidden = PlainTextResponse("Open the address that `bnc review` printed.", 403)
    response = await call_next(request) if is_authorized else forbidden
    policy = load_assets("review").build_policy(*_POLICY_DIRECTIVES)
    for name, value in (_SECURITY_HEADERS | {"Content-Security-Policy": policy}).items():
        response.headers.setdefault(name, value)
    return response
