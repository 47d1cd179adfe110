"""A hospital's certificate authority, and what it signs."""

from tests.support.programs import program, run


def authority(folder, name="authority"):
    _request(folder, name, "-addext", "keyUsage=keyCertSign")
    return folder / f"{name}.crt"


def certificate(name, signer):
    """Returns the settings of a peer on this machine."""
    signed = ["-CA", signer, "-CAkey", signer.with_suffix(".key"), "-addext", "basicConstraints=CA:FALSE"]
    _request(signer.parent, name, *signed, "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost")
    files = {
        "certificate": signer.with_name(f"{name}.crt"),
        "key": signer.with_name(f"{name}.key"),
        "authority": signer,
    }
    return {setting: str(path) for setting, path in files.items()}


def _request(folder, name, *options):
    files = ["-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/CN={name}", "-days", 90]
    run(
        program("openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        *files,
        *options,
        cwd=folder,
        check=True,
    )
