"""The Weights & Biases and MLflow trackers. Neither can remove a row, so each keeps its first row for a step."""

import atexit
import contextlib
import functools
import itertools
import logging
import os
import posixpath
import re
import threading
import uuid
from collections.abc import Iterator
from typing import Any

import psutil

from jaxlm._compat import has_wandb_key
from jaxlm.config import Config
from jaxlm.config.fields import flatten
from jaxlm.config.loading import config_to_json
from jaxlm.monitor.trackers import Point, RunDeleted, Text, Tracker
from jaxlm.storage import is_remote, read_bytes, require_held, write_bytes

log = logging.getLogger(__name__)

_NO_SUCH_RUN = re.compile("has not been initialized|previously created and deleted")  # W&B has no type for these
_MLFLOW_BATCH, _MLFLOW_PARAMETER = 1000, 6000  # its limits: values in a request, and characters in a parameter


class WandB(Tracker):
    def __init__(self, config: Config, folder: str, rank: int) -> None:
        import wandb

        options, name = config.log, config.log.name or posixpath.basename(folder)
        defaults = wandb.setup().settings
        _limit_wandb_exit_wait()
        host = options.host or defaults.base_url
        if defaults.mode == "online" and not has_wandb_key(host):
            raise PermissionError("no API key; run `wandb login`, or set WANDB_API_KEY or WANDB_MODE=offline")
        require_held(folder)
        start = functools.partial(
            _init_wandb,
            reinit="create_new",
            project=options.project,
            entity=options.entity,
            name=f"{name}-{rank}" if options.every_host else name,
            group=options.group or (name if options.every_host else None),
            config=config_to_json(config),
            allow_val_change=True,
            dir=None if is_remote(folder) else folder,
            settings=wandb.Settings(base_url=host, silent=True, console="off", finish_timeout=20),
        )
        id_path = f"{folder}/trackers/wandb-{rank}.id"
        run_id = _read(id_path)
        # A run that was begun offline is not on the server until it is synced.
        is_on_the_server = run_id and defaults.mode == "online" and not _read(f"{folder}/trackers/{run_id}.offline")
        try:
            run_id = run_id or _new_id(id_path)
            self._run = start(id=run_id, resume="must" if is_on_the_server else "allow")
        except wandb.Error as error:  # W&B never reuses the id of a deleted run
            if not _NO_SUCH_RUN.search(str(error)):
                raise
            log.warning(f"W&B has no run {run_id} in {options.project}, so jaxlm is creating a new one")
            run_id = _new_id(id_path)
            self._run = start(id=run_id, resume="allow")
        # Offline there is no server to say how far the run has come.
        self._progress_path = f"{folder}/trackers/{run_id}.offline" if self._run.offline else None
        self.last_step = int(_read(self._progress_path) or -1) if self._progress_path else self._run.step - 1
        log.info(f"W&B run: {self._run.url or self._run.settings.sync_dir}")

    def add(self, points: list[Point]) -> None:
        for point in points:
            self._run.log(point.numbers, step=point.step, commit=True)
            self.last_step = point.step
        if self._progress_path:
            write_bytes(self._progress_path, str(self.last_step).encode())

    def add_text(self, text: Text) -> None:
        self._run.summary.update({text.name: text.text, f"{text.name}_step": text.step})

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)


def _init_wandb(**options: Any) -> Any:
    import wandb

    try:
        return wandb.init(**options)
    except wandb.Error:
        wandb.setup().ensure_service().inform_finish(options["id"])  # or every later try finds the id "in use"
        raise


@functools.cache
def _limit_wandb_exit_wait() -> None:
    """W&B's exit hook waits forever for a server that does not answer. This hook runs first, with a time limit."""
    import wandb

    def tear_down() -> None:
        exiting.wait()
        wandb.teardown()

    def at_exit() -> None:
        exiting.set()
        thread.join(5)
        for child in psutil.Process().children():  # it would outlive us, and hold our output open
            with contextlib.suppress(psutil.Error):
                if child.name() == "wandb-core":
                    child.kill()

    exiting, thread = threading.Event(), threading.Thread(target=tear_down, daemon=True)
    thread.start()  # now, because Python starts no thread once it is exiting
    atexit.register(at_exit)


class MLflow(Tracker):
    def __init__(self, config: Config, folder: str, rank: int) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        options, id_path = config.log, f"{folder}/trackers/mlflow.id"
        client, ours = MlflowClient(options.host), _read(id_path) or _new_id(id_path)
        self._client = client
        # A deleted experiment keeps its name.
        for project in itertools.chain([options.project], (f"{options.project}-{n}" for n in itertools.count(2))):
            if not (known := client.get_experiment_by_name(project)) or known.lifecycle_stage == "active":
                break
        if project != options.project:
            log.warning(f"the MLflow experiment {options.project} was deleted, so the run goes to {project}")
        experiment = known.experiment_id if known else client.create_experiment(project)
        # MLflow picks a run's id itself, and a kill could come before we had stored that. So ours is a tag.
        found = client.search_runs([experiment], f"tags.jaxlm_id = '{ours}'")
        run = found[0] if found else client.create_run(experiment, tags={"jaxlm_id": ours})
        self._id, self.last_step = run.info.run_id, int(run.data.metrics.get("step", -1))
        client.update_run(self._id, "RUNNING", options.name or posixpath.basename(folder))

        # A parameter cannot change, so a later value is a tag.
        settings = {name: str(value)[:_MLFLOW_PARAMETER] for name, value in flatten(config).items()}
        first = settings | run.data.params
        tags = {name: now for name, now in settings.items() if now != first[name] or name in run.data.tags}
        tags |= {"group": options.group} if options.group else {}
        params = [Param(name, value) for name, value in settings.items() if name not in run.data.params]
        client.log_batch(self._id, params=params, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)
        log.info(f"MLflow run: {self._id}, in the experiment {project}")

    def add(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        # A request holds whole rows, so that the metric `step` tells which are stored.
        rows = max(_MLFLOW_BATCH // max(len(point.row) for point in points), 1)
        for start in range(0, len(points), rows):
            some = points[start : start + rows]
            metrics = [
                Metric(_mlflow_name(name), x, int(point.time * 1000), point.step)
                for point in some
                for name, x in point.numbers.items()
            ]
            with self._detecting_deletion():
                self._client.log_batch(self._id, metrics, synchronous=True)
            self.last_step = some[-1].step

    def add_text(self, text: Text) -> None:
        with self._detecting_deletion():
            self._client.log_text(self._id, text.text, f"{text.name}/{text.step}.txt")

    def close(self, succeeded: bool) -> None:
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # standard output is for results
        with self._detecting_deletion():
            self._client.set_terminated(self._id, "FINISHED" if succeeded else "KILLED")

    @contextlib.contextmanager
    def _detecting_deletion(self) -> Iterator[None]:
        """Deleting an experiment deletes its runs."""
        from mlflow import MlflowException

        try:
            yield
        except MlflowException as error:
            is_purged = error.error_code == "RESOURCE_DOES_NOT_EXIST"
            if is_purged or self._client.get_run(self._id).info.lifecycle_stage == "deleted":
                raise RunDeleted from None
            raise


def _new_id(path: str) -> str:
    """Stores a new run id, so that every start of the run uses the same one."""
    run_id = uuid.uuid4().hex
    write_bytes(path, run_id.encode())
    return run_id


def _read(path: str) -> str:
    try:
        return read_bytes(path).decode().strip()
    except FileNotFoundError:
        return ""


def _mlflow_name(name: str) -> str:
    """A column can be named after a source's path, and MLflow refuses a whole request for one odd name."""
    return posixpath.normpath(re.sub(r"[^\w./ -]|\.\.", "_", name))
