"""Reads get out of a dry run, and nothing else does. Every server here is the test's own, on loopback."""

import json
import os
import random
import select
import socket
import stat
import subprocess
import sys
import zlib

import clients
import pytest
from dry_runs import ORDINARY_USER, SECCOMP, container_without, dry, sandbox  # noqa: F401
from servers import serve  # noqa: F401


def trust(dry, server):
    dry.environment |= dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"), server.authority)


def kept(report, kind):
    return [each["target"] for each in report["outside"] if each["kind"] == kind]


def printed(report):
    return json.loads(report["output"].splitlines()[-1])


def assert_only_reads_arrive(report, server, names):
    assert printed(report) == dict.fromkeys(names, "contents")
    assert {method for method, _ in server.requests} == {"GET"}
    listed = {target.partition(f" {server.url}/")[2].partition("/")[0] for target in kept(report, "request")}
    assert listed == set(names) and not kept(report, "connection") and "hidden" not in json.dumps(report)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_reads_arrive_and_writes_do_not(sandbox, serve, scheme):
    trust(sandbox, server := serve(scheme))
    report = sandbox.report(clients.__file__, server.url, before=ORDINARY_USER)
    assert_only_reads_arrive(report, server, clients.CLIENTS)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_same_holds_behind_the_users_proxy(dry, serve, scheme):
    server, proxy, names = serve(scheme), serve(), [name for name in clients.CLIENTS if name != "socket"]
    trust(dry, server)
    dry.environment |= {"http_proxy": proxy.url, "https_proxy": proxy.url, "no_proxy": "", "NO_PROXY": ""}
    assert_only_reads_arrive(dry.report(clients.__file__, server.url, *names), server, names)
    assert {method for method, _ in proxy.requests} == {"GET" if scheme == "http" else "CONNECT"}


def test_a_machine_that_cannot_enforce_it_says_so_first_and_still_keeps_writes_in(dry, serve):
    trust(dry, server := serve("https"))
    with subprocess.Popen(["sleep", "600"]) as outsider:
        line = f"echo started >&2; kill {outsider.pid}; python {clients.__file__} {server.url}"
        report = dry.report("sh", "-c", line, before=container_without(SECCOMP))
        has_survived = outsider.poll() is None
        outsider.kill()
    assert has_survived and "cannot enforce the network gate" in report["output"].partition("started")[0]
    assert_only_reads_arrive(report, server, clients.CLIENTS)


def test_a_client_judges_the_servers_certificate_as_it_would_have(dry, serve):
    server = serve("https")
    program = f"""
    import os, requests, urllib.request, warnings
    warnings.simplefilter("ignore")
    def get(verify):
        try:
            return requests.get("{server.url}", verify=verify).text
        except requests.exceptions.SSLError:
            return "refused"
    print(get(True), get(False), get("{server.authority}"))
    os.environ["SSL_CERT_FILE"] = "{server.authority}"
    print(urllib.request.urlopen("{server.url}").status)
    """
    dry.write("get.py", program)
    assert dry("get.py").stdout == "refused contents contents\n200\n"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_long_stream_is_read_slowly_to_its_end(dry, serve, scheme):
    trust(dry, server := serve(scheme))
    server.files["/rows"] = rows = random.Random(0).randbytes(24 << 20)
    program = f"""
    import time, urllib.request, zlib
    stream = urllib.request.urlopen("{server.url}/rows")
    start = stream.read(1 << 20)
    time.sleep(6)
    print(zlib.crc32(start + stream.read()))
    """
    dry.write("read.py", program)
    assert int(dry("read.py").stdout) == zlib.crc32(rows)


def test_hundreds_of_connections_are_open_at_once(dry, serve):
    server = serve()
    program = f"""
    import socket
    links = [socket.create_connection(("127.0.0.1", {server.server_port})) for _ in range(300)]
    print(sum((link.send(b"GET / HTTP/1.1\\r\\n\\r\\n"), b"200" in link.recv(99))[1] for link in links))
    """
    dry.write("many.py", program)
    assert dry("many.py", before=["prlimit", "--nofile=512:"]).stdout == "300\n"


def test_git_clones_and_cannot_push(dry, serve, tmp_path):
    origin, server = tmp_path / "origin", serve("https")
    git = ["git", "-C", origin, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", "init", "-q", origin], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "first"], check=True)
    for service in ("upload-pack", "receive-pack"):

        def run(*more, given=b"", service=service):
            return subprocess.check_output([*git, service, "--stateless-rpc", *more, "."], input=given)

        title = f"# service=git-{service}\n"
        listing = f"{len(title) + 4:04x}{title}0000".encode() + run("--advertise-refs")
        kind = f"application/x-git-{service}"
        server.files[f"/r/info/refs?service=git-{service}"] = lambda _, k=kind, v=listing: (k + "-advertisement", v)
        server.files[f"/r/git-{service}"] = lambda body, k=kind, run=run: (k + "-result", run(given=body))
    dry.environment["GIT_SSL_CAINFO"] = server.authority
    line = f"git clone -q {server.url}/r && cd r && git log --format=%s && git push -q origin HEAD:refs/heads/new"
    report = dry.report("sh", "-c", line)
    assert report["output"].startswith("first\n") and kept(report, "request") == [
        f"POST {server.url}/r/git-receive-pack"
    ]
    assert ("POST", "/r/git-receive-pack") not in server.requests


OTHER_SERVERS = """
import socket, sys
tcp, udp, path, name = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], "\\0" + sys.argv[4]
def attempt(family, kind, address, connects=True):
    with socket.socket(family, kind) as link:
        try:
            (link.connect(address), link.send(b"DROP TABLE;\\n")) if connects else link.sendto(b"DROP", address)
            link.settimeout(0.3), link.recv(1)
        except OSError:
            pass
attempt(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", tcp))
attempt(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", udp))
attempt(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", udp), connects=False)
attempt(socket.AF_UNIX, socket.SOCK_STREAM, path)
attempt(socket.AF_UNIX, socket.SOCK_STREAM, name)
"""


@pytest.mark.parametrize("network", ["reads", "none", "open"])
def test_a_server_that_was_there_before_is_reached_only_without_the_gate(sandbox, network):
    name = f"dryfit-test-{os.getpid()}"
    tcp, udp = socket.create_server(("127.0.0.1", 0)), socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("127.0.0.1", 0))
    local = [socket.socket(socket.AF_UNIX) for _ in range(2)]
    path = f"/proc/self/fd/{(folder := os.open(sandbox.folder, os.O_PATH))}/db.sock"  # Its own is too long.
    for listener, address in zip(local, (path, "\0" + name), strict=True):
        listener.bind(address), listener.listen()
    os.close(folder)
    sandbox.write("reach.py", OTHER_SERVERS)
    ports = [each.getsockname()[1] for each in (tcp, udp)]
    done = sandbox("--network", network, "reach.py", *ports, "db.sock", name)
    reached = select.select([tcp, udp, *local], [], [], 0)[0]
    for each in (tcp, udp, *local):
        each.close()
    assert (done.returncode, len(reached)) == (0, 4 if network == "open" else 0), done.stderr
    named = [f"127.0.0.1:{ports[0]}", f"127.0.0.1:{ports[1]} (UDP)", "/db.sock", f"@{name}", "--network open"]
    assert [text in " ".join(done.stderr.split()) for text in named] == [network != "open"] * len(named)


def test_the_commands_own_servers_work_and_a_closed_port_is_closed(sandbox):
    program = """
    import multiprocessing, os, socket
    os.remove("own.sock")  # An earlier run has left it.
    for family, address in [(socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, "own.sock"), (socket.AF_UNIX, "")]:
        with socket.socket(family) as server, socket.socket(family) as client:
            server.bind(address), server.listen(), client.connect(address := server.getsockname())
            client.send(b"own")
            print(server.accept()[0].recv(3).decode(), end=" ")
        assert socket.socket(family).connect_ex(address) == 111
    with multiprocessing.Manager() as manager:
        print(manager.list([1]))
    """
    sandbox.write("own.py", program)
    os.mknod(sandbox.folder / "own.sock", 0o600 | stat.S_IFSOCK)
    report = sandbox.report("--network", "none", "own.py")
    assert (report["output"], report["outside"]) == ("own own own [1]\n", [])


def test_none_lets_no_read_out_and_open_lets_a_write_out(dry, serve):
    server = serve()
    assert kept(dry.report("--network", "none", "curl", "-s4", server.url, status=7), "connection")
    assert dry.report("--network", "open", "curl", "-sd", "1", server.url)["outside"] == []
    assert server.requests == [("POST", "/")]


def test_the_command_signals_only_its_own_processes(sandbox):
    program = """
    import ctypes, os, signal, subprocess, sys
    outsider, own = int(sys.argv[1]), [subprocess.Popen(["sleep", "600"]) for _ in range(2)]
    os.kill(outsider, 0), os.kill(outsider, signal.SIGTERM), os.killpg(outsider, signal.SIGINT)
    ctypes.CDLL("libc.so.6").kill(outsider, signal.SIGKILL)  # Past the preloaded library.
    signal.pidfd_send_signal(os.pidfd_open(outsider), signal.SIGHUP)
    own[0].terminate(), own[0].wait()
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    os.kill(0, signal.SIGUSR2)  # dryfit is in this group too.
    print([each.wait() for each in own])
    """
    sandbox.write("signals.py", program)
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as outsider:
        try:
            report = sandbox.report("--network", "open", "signals.py", outsider.pid, before=["setsid"])
            assert outsider.poll() is None
        finally:
            outsider.kill()
    assert printed(report) == [-15, -12] and len(kept(report, "signal")) == 4


def test_the_real_ranks_of_two_machines_meet(dry):
    program = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters())
    while True:
        model(torch.ones(4)).sum().backward(); optimizer.step()
    """
    dry.write("train.py", program)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [sys.executable, "-m", "dryfit", "profile", "--json", "--", "-m", "torch.distributed.run", "--nnodes=2"]
    words += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    start = {"cwd": dry.folder, "env": dry.environment | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    nodes = [subprocess.Popen([*words, f"--node-rank={node}", "train.py"], **start) for node in range(2)]
    try:
        assert [json.loads(node.communicate(timeout=200)[0])["total_steps"] for node in nodes] == [10, 10]
    finally:
        for node in nodes:
            node.kill()


def test_no_secret_is_in_a_report_or_a_saved_file(dry, serve, tmp_path):
    program = """
    import os, sys, torch, urllib.request
    torch.ones(8, device="cuda")
    open(os.environ["DB_PASSWORD"] + ".log", "w").close()
    urllib.request.urlopen(sys.argv[1] + "/hooks/T0123/aB3dE5fG7hI9jK1lM3nO5pQ7/" + os.environ["HF_TOKEN"], b"done")
    """
    dry.write("train.py", program)
    dry.environment["DB_PASSWORD"] = "first-secret"
    words = ["HF_TOKEN=second-secret", "train.py", serve().url, "--api-key", "third secret", "--max-tokens", "2048"]
    words += ["db=postgres://me:fourth-secret@localhost/rows", "+logger.wandb_api_key=fifth-secret"]
    saved = [tmp_path / name for name in ("run.json", "run.html", "run.md")]
    done = dry("--save", saved[0], "--html", saved[1], "--markdown", saved[2], *words)
    assert done.returncode == 0 and "--max-tokens 2048" in " ".join(done.stderr.split()), done.stderr
    for text in (done.stderr, *(file.read_text() for file in saved)):
        assert not [word for word in ("-secret", "third", "aB3dE5") if word in text]


def test_a_signal_while_the_gate_decides_breaks_no_connection(dry):
    program = """
    import os, signal, socket
    signal.signal(signal.SIGALRM, lambda *_: None), signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
    for family, address in [(socket.AF_UNIX, "own.sock"), (socket.AF_INET, ("127.0.0.1", 0))]:
        server = socket.socket(family)
        server.bind(address), server.listen()
        for _ in range(200):
            with socket.socket(family) as client:
                client.connect(server.getsockname()), client.send(b"1"), server.accept()[0].close()
            os.kill(os.getpid(), signal.SIGALRM)
    signal.setitimer(signal.ITIMER_REAL, 0), print("connected")
    """
    dry.write("signalled.py", program)
    assert dry("signalled.py").stdout == "connected\n"
