"""Hotkeys: loading them, signing, and checking signatures."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from bittensor import Wallet, sp_core
from bittensor.keyfiles import Keyfile

from node.protocol.errors import ConfigError, printable
from node.protocol.wire import digest_of


class Key:
    """A hotkey whose secret this node holds, for signing documents and chain writes."""

    def __init__(self, pair: Any) -> None:
        self.pair = pair
        self.hotkey = str(pair.ss58_address)

    def sign(self, message: bytes) -> bytes:
        return bytes(self.pair.sign(message))

    @classmethod
    def from_phrase(cls, phrase: str) -> "Key":
        """A key that anyone who knows the phrase can make: for demos, never for funds."""
        return cls(sp_core.Keypair.create_from_seed(bytes.fromhex(digest_of(phrase.encode()))))

    @classmethod
    def generate(cls) -> "Key":
        return cls(sp_core.Keypair.create_from_mnemonic(sp_core.Keypair.generate_mnemonic(12)))

    @classmethod
    def load(cls, path: Path, password: str | None = None) -> "Key":
        file = Keyfile(str(path))
        try:
            if not Path(file.path).is_file():  # Raises if this user may not look.
                raise ConfigError(f"the hotkey file {file.path} does not exist: check [wallet]")
            if file.is_encrypted() and password is None:
                raise ConfigError(
                    f"the hotkey {file.path} is encrypted: set MUSTER_WALLET__PASSWORD"
                )
            key = cls(file.get_keypair(password))
        except (OSError, ValueError, sp_core.KeyfileError, sp_core.WrongPasswordError) as error:
            raise ConfigError(f"cannot open the hotkey {file.path}: {printable(error)}") from None
        if not key._signs():
            raise ConfigError(
                f"{file.path} holds no secret key that muster can sign with: "
                "name the hotkey's own file, and not the one that ends in pub.txt"
            )
        return key

    def _signs(self) -> bool:
        trial = b"muster: a trial of the hotkey"
        with suppress(ValueError, sp_core.KeyfileError):
            return verify(self.hotkey, trial, self.sign(trial))
        return False

    @classmethod
    def load_or_create(cls, path: Path, wallet: str, hotkey: str) -> "Key":
        if not (file := _keyfile(path, wallet, hotkey)).exists_on_device():
            cls.generate().save(path, wallet, hotkey)
        return cls.load(Path(file.path))

    def save(self, path: Path, wallet: str, hotkey: str) -> None:
        _keyfile(path, wallet, hotkey).set_keypair(self.pair, encrypt=False)


def _keyfile(path: Path, wallet: str, hotkey: str) -> Any:
    return Wallet(wallet, hotkey, str(path)).hotkey_file


def coldkey_beside(hotkey_file: Path) -> str | None:
    """The address of the wallet's coldkey, if the hotkey's file lies in a wallet that names one."""
    with suppress(OSError, ValueError, sp_core.KeyfileError):
        file = Keyfile(str(hotkey_file.parent.parent / "coldkeypub.txt"))
        if file.exists_on_device() and not file.is_encrypted():
            return str(file.get_keypair(None).ss58_address)
    return None


def verify(hotkey: str, message: bytes, signature: bytes) -> bool:
    # An address does not say which of the two schemes its key uses.
    for scheme in (sp_core.CRYPTO_SR25519, sp_core.CRYPTO_ED25519):
        with suppress(ValueError):
            if sp_core.verify(message, signature, hotkey, scheme):
                return True
    return False


def is_address(text: str) -> bool:
    try:
        sp_core.ss58_decode(text)
    except ValueError:
        return False
    return True
