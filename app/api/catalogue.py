"""What this service can compile, and for what."""

from fastapi import APIRouter

from app import schemas
from app.api.dependencies import TheService
from compiler.spec import Extensions
from compiler.target import PRESETS
from workers.catalogue import Operators, operators, own_offer, pooled
from workers.needs import Machine

router = APIRouter(tags=["catalogue"])


@router.get("/targets")
def list_targets(service: TheService) -> schemas.ServedTargets:
    """The presets that a spec can name, and the workers on whose own hardware each can be run and timed."""
    workers = [schemas.Worker(name=name, hardware=it.hardware) for name, it in service.fleet.workers().items()]

    def served(preset: schemas.Preset) -> schemas.ServedPreset:
        machine = Machine.of([target := PRESETS[preset.name]])
        hosts = [it.name for it in workers if machine.is_in(it.hardware) and not target.is_desktop]
        return schemas.ServedPreset(**vars(preset), runs_on=hosts)

    return schemas.ServedTargets(targets=list(map(served, schemas.Targets.presets().targets)), workers=workers)


@router.get("/backends")
def list_backends(service: TheService) -> Extensions:
    """The backends and kinds of device that a spec can name, and plug-ins' intrinsics. An unusable one says why.

    These are the workers'. While none is running, they are those that are installed with the API."""
    return pooled(service.fleet.offers() or [own_offer(service.settings.pass_env)])


@router.get("/ops")
def list_ops(service: TheService) -> Operators:
    """The operators that the compiler takes."""
    return operators(service.settings.pass_env)
