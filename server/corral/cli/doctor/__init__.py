"""`corral doctor`: this machine and installation, and what would make corral slow or fail."""

from corral.cli.arguments import AsJson, Config, settings_from
from corral.cli.doctor.build import check_build, check_devices
from corral.cli.doctor.machine import check_cpu, check_memory, check_system
from corral.cli.doctor.report import Report
from corral.cli.doctor.settings import check_home, check_models, check_server
from corral.errors import ConfigError


async def doctor(config: Config = None, as_json: AsJson = False) -> None:
    """It holds no keys, addresses or names of model files, so it can go into a bug report."""
    report = Report()
    check_system(report)
    check_cpu(report)
    check_memory(report)
    await check_build(report)
    devices = await check_devices(report)
    try:
        settings = settings_from(config)
    except ConfigError:  # Its message may quote a key that was written in the wrong place.
        report.problem("The settings are not valid. `corral serve` says why.")
    else:
        check_home(report, settings.home)
        check_server(report, settings)
        check_models(report, settings, devices)
    report.show(as_json)
