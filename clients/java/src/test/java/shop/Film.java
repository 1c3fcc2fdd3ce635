package shop;

import jakarta.persistence.Entity;
import jakarta.persistence.Id;

/** A row of the table that {@link CachingTest} makes. */
@Entity
public class Film {
    @Id
    long id;
    String title;
}
