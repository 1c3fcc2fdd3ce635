"""What a type checker must see. `scripts/lint` checks this file, and nothing runs it."""

from typing_extensions import assert_type

import snowshed

shed = snowshed.embedded()


@shed.cached("film")
def film(film_id: int) -> str | None:
    return None


@shed.cached("page")
async def page(slug: str) -> bytes:
    return b""


class Shop:
    @shed.cached("price")
    def price(self, item: int) -> float:
        return 0.0

    @shed.cached("stock")
    async def stock(self, item: int) -> int:
        return 0

    @shed.cached("rate")
    @classmethod
    def rate(cls, year: int) -> float:
        return 0.0


async def use() -> None:
    assert_type(film(1), str | None)
    assert_type(film.get_many([1]), list[str | None])
    assert_type(await page("home"), bytes)
    assert_type(await page.get_many(["home"]), list[bytes])
    assert_type(Shop().price(1), float)
    assert_type(await Shop().stock(1), int)
    assert_type(Shop.rate(2030), float)
    await page.invalidate("home")
    film("1")  # type: ignore[arg-type]
    Shop().price("1")  # type: ignore[arg-type]
