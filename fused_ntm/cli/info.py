"""The command ``info``."""

from fused_ntm.cli.console import print_table


def info() -> None:
    """Show versions, devices and backends."""
    from fused_ntm.environment import describe

    environment = describe()
    sections = {
        "Versions": environment.versions,
        "Devices": {
            device.name: f"{device.description}; auto selects {device.auto}" for device in environment.devices
        },
        "Backends": environment.backends,
        "Environment variables": environment.variables,
    }
    for title, entries in sections.items():
        if entries:
            print(title)
            print_table([["", *entry] for entry in entries.items()], str.ljust)
