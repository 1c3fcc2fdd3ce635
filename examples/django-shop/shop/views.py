"""Pages are cached whole. Nothing here invalidates them."""

import os
from contextlib import suppress

import snowshed
from django.db.models import F
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.loader import render_to_string
from django.urls import path
from django.views.decorators.http import require_POST

from .models import Product

shed = snowshed.connect(os.environ["REDIS_URL"])


@shed.cached("catalog_page", ttl=3600, tags=["catalog"])
def catalog_page() -> str:
    return render_to_string("catalog.html", {"products": Product.objects.order_by("name")})


@shed.cached("product_page", ttl=3600)
def product_page(id: int) -> str | None:
    # An absence gets the tag too, so a new product shows at once.
    snowshed.tag(f"product:{id}")
    product = Product.objects.filter(id=id).first()
    return None if product is None else render_to_string("product.html", {"product": product})


def catalog(request: HttpRequest) -> HttpResponse:
    return HttpResponse(catalog_page())


def product(request: HttpRequest, id: int) -> HttpResponse:
    page = product_page(id)
    if page is None:
        raise Http404
    return HttpResponse(page)


@require_POST
def buy(request: HttpRequest, id: int) -> HttpResponse:
    if not Product.objects.filter(id=id, stock__gt=0).update(stock=F("stock") - 1):
        return HttpResponse("Sold out", status=409)
    # Following takes a few milliseconds, and the buyer's very next page must show the sale.
    # If Redis is out of reach, the sale stands all the same.
    with suppress(snowshed.Error):
        shed.sync()
    return redirect(product, id)


urlpatterns = [
    path("", catalog),
    path("products/<int:id>", product),
    path("products/<int:id>/buy", buy),
]
