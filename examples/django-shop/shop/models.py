from decimal import Decimal

from django.db import models


class Product(models.Model):
    id: "models.IntegerField[int, int]" = models.IntegerField(primary_key=True)
    name: "models.TextField[str, str]" = models.TextField()
    price: "models.DecimalField[Decimal, Decimal]" = models.DecimalField(
        max_digits=8, decimal_places=2
    )
    stock: "models.IntegerField[int, int]" = models.IntegerField()

    class Meta:
        db_table = "product"
        managed = False
