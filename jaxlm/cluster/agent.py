"""The agent's path in jaxlm 0.1.0. A supervisor that was running during an upgrade restarts its workers through it."""

from jaxlm.launch.remote import run_agent

if __name__ == "__main__":
    run_agent()
